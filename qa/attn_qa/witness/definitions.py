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
        self._inherited: set[type] = set()
        for item in items:
            self._inherited.update(getattr(getattr(item, "cls", None), "__mro__", ()))
            for node in item.listchain()[1:]:
                name = getattr(node, "originalname", node.name)
                self._children.setdefault(getattr(node.parent, "nodeid", ""), {})[name] = node

    def left_out(self, module: pytest.Module) -> Iterator[tuple[str, str]]:
        """Each with its reason."""
        return self._left_out(module, ast.parse(module.path.read_bytes()).body)

    def _left_out(self, scope: Any, body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
        collected, members = self._children.get(scope.nodeid, {}), vars(scope.obj)
        written = {each.name: each for each in _definitions(body) if _is_test(each)}
        names = [each.name for each in body if isinstance(each, _Definition) and _is_test(each)]
        for name in {name for name in names if names.count(name) > 1}:
            yield f"{scope.nodeid}::{name}", f"{_NOT_COLLECTED}a later definition has its name"
        # Libraries that parametrize a test replace it with others, whose names begin with its own.
        generated = collected.keys() - written.keys()
        classes = {name for name, value in members.items() if _is_test_class(name, value)}
        for name in written.keys() | classes:
            definition, value = written.get(name), members.get(name)
            if name in collected:
                if isinstance(definition, ast.ClassDef) and isinstance(collected[name], pytest.Class):
                    yield from self._left_out(collected[name], definition.body)
            elif inspect.isclass(value) and value in self._inherited:
                continue
            elif not any(each.startswith(name) for each in generated):
                yield f"{scope.nodeid}::{name}", _reason(scope, name, value)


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
        named = node.name.startswith("Test") or "TestCase" in bases
        return named and any(map(_is_test, _definitions(node.body)))
    decorators = " ".join(ast.unparse(getattr(each, "func", each)) for each in node.decorator_list)
    is_helper = any(word.endswith(("fixture", "property", ".setter")) for word in decorators.split())
    return node.name.startswith("test") and not is_helper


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
