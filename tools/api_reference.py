"""Write docs/reference/api.md from the docstrings. With --check, print any difference and fail on it.

It reads the sources and imports none of them, so it needs no torch.
"""

import argparse
import ast
import difflib
import sys
from collections.abc import Iterator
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
# The rest of the package calls these, and users do not.
INTERNAL = {"ContextParallel.attend", "ContextParallel.explain", "Packing.packed_sides", "Packing.check_rows"}
INTERNAL |= {"Explanation.require", "DotProductAttention.extra_repr", "Capacity.holds"}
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
    returns = (
        f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    )
    if any("property" in ast.unparse(each) for each in function.decorator_list):
        return name + returns.replace(" ->", ":", 1)
    line = f"{name}({', '.join(parts)}){returns}"
    return (
        line
        if len(line) <= WIDTH
        else "\n    ".join([f"{name}(", *(f"{x}," for x in parts)]) + f"\n){returns}"
    )


def entry(name: str, node: Definition) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        yield from (code(signature(name, node)), ast.get_docstring(node) or "")
        return
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    lines = [signature(name, methods["__init__"]) if "__init__" in methods else f"class {name}{bases}"]
    fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
    lines += (f"    {ast.unparse(each.target)}: {ast.unparse(each.annotation)}" for each in fields)
    yield from (code("\n".join(lines)), ast.get_docstring(node) or "")
    for method in methods.values():
        if not method.name.startswith("_") and f"{name}.{method.name}" not in INTERNAL:
            yield from entry(f"{name}.{method.name}", method)


def code(text: str) -> str:
    return f"```text\n{text}\n```"


def blocks() -> Iterator[str]:
    yield "# API reference"
    yield "`python tools/api_reference.py` makes this page from the docstrings."
    yield "Both packages are annotated, so an editor shows the type of each argument."
    for module, (guide, names) in MODULES.items():
        tree = parse(module)
        assert tree is not None, f"there is no module {module}"
        yield from (f"## `{module}`", ast.get_docstring(tree) or "", f"Guide: [{Path(guide).name}]({guide}).")
        for name in exported(tree) if names is None else names:
            if node := find(module, name):
                yield from (f"### `{name}`", *entry(name, node))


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
