"""The requirements in a setup.py, found without running it."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from attn_qa.adopt.imports import ANY_NEED, ImportGraph
from attn_qa.adopt.modules import Module
from attn_qa.adopt.tree import Tree

_SCRIPT = PurePosixPath("setup.py")
_REQUIREMENTS = re.compile(r"(?!.*(build|setup_req|doc|lint))\w*(req|deps|dependencies)\w*", re.IGNORECASE)
_FOR_RUNNING = re.compile(r"requirements([-_/](runtime|core|main|install|prod|cuda|requirements))?\.\w+$")


@dataclass(frozen=True)
class SetupScript:
    arguments: dict[str, Any]  # Of `setup`. What only running it would give is None.
    candidates: list[str]  # The entries of every list that is named like one of requirements.
    files: list[str]  # The requirements files that it seems to read them from.


def read_setup_script(tree: Tree, graph: ImportGraph) -> SetupScript:
    names: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    for node in sorted(_statements(graph.module(_SCRIPT).tree), key=lambda node: node.lineno):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                # Of two branches that each give a value, only running it would tell which is taken.
                names[name] = None if node.col_offset and name in names else _value(value, names)
            case ast.Assign([ast.Tuple(targets)]):
                names |= dict.fromkeys(map(ast.unparse, targets))
            case ast.AugAssign(ast.Name(name), ast.Add(), value):
                names[name] = _value(ast.BinOp(ast.Name(name), ast.Add(), value), names)
            case ast.Assign([ast.Subscript(ast.Name(name), ast.Constant(key))], value) if isinstance(
                names.get(name), dict
            ):
                names[name][key] = _value(value, names)
            case ast.Expr(ast.Call(ast.Name("setup") | ast.Attribute(attr="setup"), _, keywords)):
                arguments = {each.arg: _value(each.value, names) for each in keywords if each.arg}
    if not tree.has(_SCRIPT) or arguments.get("install_requires", []) is not None:
        return SetupScript(arguments, [], [])
    candidates = [text for each in graph.reached([_SCRIPT], ANY_NEED) for text in _candidates(each)]
    named = re.findall(r"""["']([\w./-]+\.(?:txt|in))["']""", tree.text(_SCRIPT))
    files = [path for name in named for path in (name, f"requirements/{name}") if _FOR_RUNNING.search(path)]
    return SetupScript(arguments, candidates, files)


def _statements(tree: ast.AST) -> Iterator[ast.stmt]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.stmt))


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            values = [
                _value(item.value, names) if isinstance(item, ast.Starred) else [_value(item, names)]
                for item in items
            ]
            known = all(isinstance(each, list) and None not in each for each in values)
            return [entry for each in values for entry in each] if known else None
        case ast.Dict(keys, values):
            return {
                key.value: _value(each, names)
                for key, each in zip(keys, values, strict=True)
                if isinstance(key, ast.Constant)
            }
        case ast.Subscript(owner, ast.Constant(key)) if isinstance(table := _value(owner, names), dict):
            return table.get(key)
        case ast.Call(
            ast.Name("list" | "set" | "sorted" | "tuple") | ast.Attribute(attr="deepcopy"), [inner], []
        ):
            return _value(inner, names)
        case ast.BinOp(left, ast.Add(), right):
            first, second = _value(left, names), _value(right, names)
            return first + second if isinstance(first, list) and isinstance(second, list) else None
    return None


def _candidates(module: Module) -> Iterator[str]:
    for node in _statements(module.tree):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values = [value]
            case ast.FunctionDef(name):
                values = [
                    each.value for each in _statements(node) if isinstance(each, ast.Return) and each.value
                ]
            case _:
                continue
        for value in values if _REQUIREMENTS.fullmatch(name) else ():
            if isinstance(entries := _value(value, {}), list):
                yield from (entry for entry in entries if isinstance(entry, str))
