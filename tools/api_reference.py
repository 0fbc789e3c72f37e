"""Write docs/reference/api.md from the docstrings. With --check, print any difference and fail on it.

It reads the sources and imports none of them, so it needs no torch.
"""

import argparse
import ast
import difflib
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from attn_qa import files

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/api.md"
# Each module's guide, and its names if they are not those that it exports.
MODULES: dict[str, tuple[str, list[str] | None]] = {
    "attn": ("attention.md", None),
    "attn.compat": ("../guides/porting.md", None),
    "attn.integrations.transformers": ("../guides/transformers.md", None),
    "attn.library": ("attention.md", []),
    "attn.backends.base": ("../contributing.md", ["Backend", "Capacity", "Unusable"]),
    "attn_qa": ("../guides/adopting.md", None),
    "attn_qa.matrix": ("matrix.md", ["load", "Matrix"]),
    "attn_qa.envs": ("environments.md", ["prepare", "Venv", "BrokenEnvironment"]),
}
# These have the same options as the unpacked function, so the page does not repeat them.
PACKED = ("_kvpacked_func", "_qkvpacked_func")
# The rest of the package calls these, and users do not.
INTERNAL = {"ContextParallel.attend", "ContextParallel.explain", "Packing.packed_sides", "Packing.check_rows"}
INTERNAL |= {"Explanation.require", "DotProductAttention.extra_repr", "Capacity.holds"}
INTERNAL |= {"ContextParallel.plan", "Backend.bound_to_layout", "Backend.checks_cache"}
# Their guides explain these modules in full, so the page gives only each docstring's first paragraph.
IN_A_GUIDE = {"attn", "attn.integrations.transformers", "attn_qa.matrix"}
WIDTH = 100
Definition = ast.FunctionDef | ast.ClassDef


def parse(module: str) -> ast.Module | None:
    stem = (ROOT / "qa" if module.startswith("attn_qa") else ROOT).joinpath(*module.split("."))
    files = [file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.exists()]
    return ast.parse(files[0].read_text(encoding="utf-8")) if files else None


def exported(tree: ast.Module) -> list[str]:
    """`__all__` if it is a plain list, or else what `import NAME as NAME` offers to type checkers."""
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name("__all__")], ast.List([ast.Constant(), *_]) as names):
                return list(ast.literal_eval(names))
    return [node.name for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname == node.name]


def find(module: str, name: str) -> Definition | None:
    """None for a submodule."""
    tree = parse(module)
    assert tree is not None, f"there is no module {module}"
    if own := [node for node in tree.body if isinstance(node, Definition) and node.name == name]:
        return own[-1]  # After its overloads.
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.ImportFrom)
            and node.module != module
            and name in [x.name for x in node.names]
        ):
            return find(str(node.module), name)
    if parse(f"{module}.{name}") is None:
        raise SystemExit(f"{module} has no function or class {name}")
    return None


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults]

    def parameter(argument: ast.arg, default: ast.expr | None) -> str:
        return f"{argument.arg}={ast.unparse(default)}" if default else argument.arg

    parts = [parameter(*pair) for pair in zip(positional, defaults, strict=True) if pair[0].arg != "self"]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append("*" + (arguments.vararg.arg if arguments.vararg else ""))
    parts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    parts += [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    if name.endswith(PACKED):
        parts = [*parts[: defaults.count(None)], "..."]
    returns = (
        f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    )
    if any("property" in ast.unparse(each) for each in function.decorator_list):
        return name + returns.replace(" ->", ":", 1)
    return f"{name}({', '.join(parts)}){returns}"


def docstring(node: Definition | ast.Module, module: str) -> str:
    text = ast.get_docstring(node) or ""
    return text.partition("\n\n")[0] if module in IN_A_GUIDE else text


def entry(module: str, name: str, node: Definition) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield from (code([signature(name, node)]), docstring(node, module))
        return
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
    if "__init__" in methods:
        yield code([signature(name, methods["__init__"])])
    elif fields and name != "Matrix":  # matrix.md describes its fields.
        yield code(f"{ast.unparse(each.target)}: {ast.unparse(each.annotation)}" for each in fields)
    elif node.bases:
        yield code([f"class {name}({', '.join(map(ast.unparse, node.bases))})"])
    yield docstring(node, module)
    items = []
    for method in methods.values():
        if not method.name.startswith("_") and f"{name}.{method.name}" not in INTERNAL:
            text = " ".join(docstring(method, module).split())
            items.append(f"- `{signature(method.name, method)}`" + (f": {text}" if text else ""))
    yield "\n".join(items)


def code(lines: Iterable[str]) -> str:
    return "\n".join(["```text", *map(wrapped, lines), "```"])


def wrapped(line: str) -> str:
    if len(line) <= WIDTH:
        return line
    call, _, result = line.partition(" -> ")
    return textwrap.fill(call, WIDTH, subsequent_indent="    ") + (f"\n    -> {result}" if result else "")


def blocks() -> Iterator[str]:
    yield "# API reference"
    yield "This page is generated from the docstrings. An editor also shows the type of each argument."
    for module, (guide, names) in MODULES.items():
        tree = parse(module)
        assert tree is not None, f"there is no module {module}"
        yield from (f"## `{module}`", docstring(tree, module), f"Guide: [{Path(guide).name}]({guide}).")
        for name in exported(tree) if names is None else names:
            if node := find(module, name):
                yield from entry(module, name, node)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = "\n\n".join(filter(None, blocks())) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the API reference", files.holding(rb"# API reference")))
        return 0
    old = PAGE.read_text(encoding="utf-8")
    if old != text:
        sys.stdout.writelines(difflib.unified_diff(old.splitlines(True), text.splitlines(True), "old", "new"))
        print("docs/reference/api.md is out of date: run `python tools/api_reference.py`.")
    return old != text


if __name__ == "__main__":
    sys.exit(main())
