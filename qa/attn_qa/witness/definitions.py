"""Find the tests that a file defines and pytest did not collect. It only warns of some, and not of others."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_NOT_COLLECTED = "not collected: "


class Definitions:
    def __init__(self, items: Sequence[pytest.Item]) -> None:
        self._children: dict[str, dict[str, Any]] = {}  # By node id: each collected child, by its name.
        self._bases: set[tuple[str, str]] = set()  # By module and name, since a file may delete its own.
        for item in items:
            for base in getattr(getattr(item, "cls", None), "__mro__", ()):
                self._bases.add((base.__module__, base.__name__))
            for node in item.listchain()[1:]:
                name = getattr(node, "originalname", node.name)
                self._children.setdefault(getattr(node.parent, "nodeid", ""), {})[name] = node

    def left_out(self, module: pytest.Module) -> Iterator[tuple[str, str]]:
        """Each with its reason."""
        body = [each for each in ast.parse(module.path.read_bytes()).body if not _is_main_block(each)]
        calls = (node for each in body for node in ast.walk(each) if isinstance(node, ast.Call))
        helpers = {call.func.id for call in calls if isinstance(call.func, ast.Name)}
        return self._left_out(module, body, helpers)

    def _left_out(self, scope: Any, body: list[ast.stmt], helpers: set[str]) -> Iterator[tuple[str, str]]:
        collected, members = self._children.get(scope.nodeid, {}), vars(scope.obj)
        definitions = list(_definitions(body))
        written = {each.name: each for each in definitions if _is_test(each)}
        generated = collected.keys() - {each.name for each in definitions}
        classes = {name for name, value in members.items() if _is_test_class(name, value)}
        for name in written.keys() | classes:
            test, definition, value = f"{scope.nodeid}::{name}", written.get(name), members.get(name)
            if _is_redefined(name, body, value):
                yield f"{test} (the first)", f"{_NOT_COLLECTED}a later definition has its name"
            if name not in collected:
                home = value.__module__ if inspect.isclass(value) else scope.module.__name__
                is_base = (home, name) in self._bases or _has_subclasses_elsewhere(name, value)
                if not (name in helpers or is_base or _was_replaced(name, definition, value, generated)):
                    yield test, _reason(scope, name, value)
            elif isinstance(definition, ast.ClassDef) and isinstance(collected[name], pytest.Class):
                yield from self._left_out(collected[name], definition.body, helpers)
            elif definition:
                for inner in _indented_by_mistake(definition):
                    yield f"{test}::{inner}", f"{_NOT_COLLECTED}it is defined inside another test"


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _definitions(nodes: Sequence[ast.AST]) -> Iterator[_Definition]:
    """Those of one scope, under whatever `if`, `try` or `with`."""
    for node in nodes:
        if isinstance(node, _Definition):
            yield node
        elif not isinstance(node, ast.expr):
            yield from _definitions(list(ast.iter_child_nodes(node)))


def _is_test(node: _Definition) -> bool:
    if isinstance(node, ast.ClassDef):
        bases = " ".join(map(ast.unparse, node.bases))
        named = node.name.startswith("Test") or node.name.endswith(("Test", "Tests")) or "TestCase" in bases
        return named and any(map(_is_test, _definitions(node.body)))
    is_helper = any(name.endswith(("fixture", "property", ".setter")) for name in _decorators(node))
    return node.name.startswith("test") and not is_helper


def _decorators(node: _Definition) -> list[str]:
    return [ast.unparse(getattr(each, "func", each)) for each in node.decorator_list]


def _is_redefined(name: str, body: list[ast.stmt], value: Any) -> bool:
    """Of two definitions under `if` and `else`, neither replaces the other."""
    namesakes = [each for each in _definitions(body) if each.name == name and _is_test(each)]
    always = [each for each in namesakes if each in body]
    if len(always) != 1 or len(namesakes) == 1:
        return len(always) > 1
    line = getattr(getattr(inspect.unwrap(value), "__code__", None), "co_firstlineno", 0)
    later = (each for each in namesakes if each.lineno > always[0].lineno)
    return any(line in (each.lineno, *(part.lineno for part in each.decorator_list)) for each in later)


def _has_subclasses_elsewhere(name: str, value: Any) -> bool:
    """A mixin, whose subclasses may be another suite's."""
    return inspect.isclass(value) and not name.startswith("Test") and bool(type.__subclasses__(value))


def _was_replaced(name: str, definition: _Definition | None, value: Any, generated: set[str]) -> bool:
    """Libraries that parametrize a test put others in its place, mostly with names that begin as its own."""
    if any(each.startswith(name) for each in generated):
        return True
    is_gone = value is None or not getattr(value, "__test__", True)
    decorators = _decorators(definition) if definition else []
    return bool(generated) and is_gone and not all(each.startswith("pytest.") for each in decorators)


def _indented_by_mistake(test: _Definition) -> Iterator[str]:
    used = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    for inner in _definitions(test.body):
        is_plain = all(name.startswith("pytest.mark.") for name in _decorators(inner))
        if inner.name.startswith("test_") and is_plain and inner.name not in used:
            yield inner.name


def _is_test_class(name: str, value: object) -> bool:
    """Its tests may be inherited, or it may have been imported."""
    if not (name.startswith("Test") and inspect.isclass(value) and getattr(value, "__test__", True)):
        return False
    methods = (inspect.getattr_static(value, each, None) for each in dir(value) if each.startswith("test"))
    return any(map(inspect.isfunction, methods))


def _reason(scope: Any, name: str, value: Any) -> str:
    if value is None:
        return f"{_NOT_COLLECTED}its definition was passed over or deleted"
    if not (getattr(value, "__test__", True) and getattr(scope.obj, "__test__", True)):
        return f"{_NOT_COLLECTED}__test__ is false"
    if not inspect.isclass(value):
        if not scope.funcnamefilter(name):
            return "ignored at collection by python_functions"
        return f"{_NOT_COLLECTED}pytest does not take it for a test"
    if not scope.classnamefilter(name):
        return "ignored at collection by python_classes"
    if value.__init__ is not object.__init__ or value.__new__ is not object.__new__:
        return f"{_NOT_COLLECTED}its class has a constructor"
    if not any(map(scope.funcnamefilter, dir(value))):
        return "ignored at collection by python_functions"
    return f"{_NOT_COLLECTED}pytest finds no test in its class"
