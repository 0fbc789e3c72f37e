"""Find a repository's tests, and the FlashAttention generations that each one reaches by importing."""

import ast
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from attn_qa.matrix import Generation

# The first that matches counts: FA4 lives inside FA2's package name.
_KERNEL_MODULES: dict[str, Generation] = {
    "flash_attn.cute": "fa4",
    "flash_attn_3": "fa3",
    "flash_attn_interface": "fa3",
    "flash_attn": "fa2",
}
_NOT_SOURCES = {"build", "dist", "node_modules", "third_party", "wheelhouse", "__pycache__"}


@dataclass(frozen=True)
class TestFile:
    path: PurePosixPath
    generations: frozenset[Generation]
    mentions_cuda: bool


@dataclass(frozen=True)
class Sources:
    generations: frozenset[Generation]
    test_folders: tuple[str, ...]
    tests: tuple[TestFile, ...]


def read_sources(root: Path, test_folders: Sequence[str]) -> Sources:
    files = sorted(_python_files(root))
    imports = cache(lambda file: frozenset(_imports(root, file)))
    by_module = defaultdict(list)
    for file in files:
        # Any folder may be on sys.path, so a file answers to each ending of its dotted path.
        parts = file.parent.parts if file.stem == "__init__" else file.with_suffix("").parts
        for start in range(len(parts)):
            by_module[".".join(parts[start:])].append(file)

    def reached(test: PurePosixPath) -> frozenset[Generation]:
        seen, waiting, names = {test}, [test], set[str]()
        while waiting:
            found = imports(waiting.pop())
            names |= found
            new = {file for name in found for part in _prefixes(name) for file in by_module[part]} - seen
            seen |= new
            waiting += new
        return _generations(names)

    tests = [file for file in files if file.match("test_*.py") or file.match("*_test.py")]
    folders = tuple(dict.fromkeys(test_folders) or _folders(tests))
    return Sources(
        _generations({name for file in files for name in imports(file)}),
        folders,
        tuple(
            TestFile(file, reached(file), b"cuda" in (root / file).read_bytes().lower())
            for file in tests
            if any(file.is_relative_to(folder) for folder in folders)
        ),
    )


def _python_files(root: Path) -> Iterator[PurePosixPath]:
    for folder, children, names in os.walk(root):
        children[:] = [
            child
            for child in children
            if not child.startswith(".")
            and child not in _NOT_SOURCES
            and not any(Path(folder, child, mark).exists() for mark in ("pyvenv.cfg", "conda-meta", ".git"))
        ]
        paths = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from (PurePosixPath(path.relative_to(root)) for path in paths if path.is_file())


def _folders(tests: list[PurePosixPath]) -> list[str]:
    """The usual folders if they hold tests, or else wherever the tests are."""
    tops = sorted({test.parts[0] for test in tests})
    return [top for top in tops if top in ("test", "tests")] or tops or ["tests"]


def _imports(root: Path, file: PurePosixPath) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse((root / file).read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return  # A template, generated data or another Python's syntax. If it is a test, pytest will say so.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                package = [*(file.parts[:-level] if level else ()), *([module] if module else [])]
                yield from (".".join([*package, alias.name]) for alias in names)
            case ast.Call(
                ast.Attribute(attr="importorskip" | "import_module"), [ast.Constant(str(name)), *_]
            ):
                yield name


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _generations(names: set[str]) -> frozenset[Generation]:
    found = (next((kind for m, kind in _KERNEL_MODULES.items() if m in _prefixes(n)), None) for n in names)
    return frozenset(filter(None, found))
