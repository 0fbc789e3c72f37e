"""The arguments that a setup.py spells out. It is never run."""

import ast
import contextlib
from typing import Any

from attn_qa.adopt.tree import Tree


def read_setup_script(tree: Tree) -> dict[str, Any]:
    """Those of `setup`. What only running it would give is None."""
    try:
        nodes = list(ast.walk(ast.parse(tree.text("setup.py"))))
    except (SyntaxError, ValueError, RecursionError):
        return {"install_requires": None, "packages": None}
    for node in nodes:
        match node:
            case ast.Call(ast.Name("setup") | ast.Attribute(attr="setup"), _, keywords):
                return {each.arg: _literal(each.value, nodes) for each in keywords if each.arg}
    return {}


def _literal(value: ast.expr, nodes: list[ast.AST]) -> Any:
    """A name stands for its value if the script only sets it and passes it on."""
    if isinstance(value, ast.Name):
        uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == value.id]
        assigned = [node.value for node in nodes if isinstance(node, ast.Assign) and node.targets[0] in uses]
        value = assigned[0] if assigned and len(uses) == 2 else value
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(value)
    return None
