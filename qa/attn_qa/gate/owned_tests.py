"""Whether a change reaches a suite's tests: their files, helpers, data or pytest settings."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from attn_qa import files, repository
from attn_qa.gate.diff import Change, is_inside
from attn_qa.gate.named_files import NamedFiles, steps_of
from attn_qa.matrix import Matrix, Suite
from attn_qa.matrix.ownership import files_in, is_test_file, test_files_in

_PYTEST_FILES = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_SHARED_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini")
_ANY_MODULE = "*"


class OwnedTests:
    def __init__(self, matrix: Matrix, base_commit: str) -> None:
        self._matrix, self._base_commit = matrix, base_commit
        self._owned = {name: set(_owned(matrix, suite)) for name, suite in matrix.suites.items()}
        self._named = {name: NamedFiles(matrix, suite) for name, suite in matrix.suites.items()}
        self._all_owned = set[PurePosixPath]().union(*self._owned.values())
        self._test_folders = set(map(PurePosixPath, matrix.test_folders))
        # A suite's tests need not lie in `test_folders`.
        self._test_folders |= {
            folder for path in self._all_owned for folder in path.parents if folder.name.startswith("test")
        }
        self._imported: dict[str, set[str]] = {}

    def is_named(self, suite: Suite, change: Change) -> bool:
        named = self._named[suite.name]
        is_module = change.path.suffix == ".py" and not _names(change.path).isdisjoint(named.modules)
        return is_module or named.holds(change.path)

    def are_reached(self, suite: Suite, change: Change) -> bool:
        owned, path = self._owned[suite.name], change.path
        places = self._named[suite.name].places
        if any(map(change.touches, owned)) or any(is_inside(each, path) for each in places):
            return True
        if self._is_above(path, owned) and self._changes_pytest(path):
            return True
        if not self._in_test_folder(path):
            return path.suffix == ".py" and not _names(path).isdisjoint(_readers(self._matrix))
        if not is_test_file(path) and self._is_beside(path, owned):
            return True
        return path.suffix == ".py" and not self._imports_of(suite).isdisjoint({_ANY_MODULE, *_names(path)})

    def _in_test_folder(self, path: PurePosixPath) -> bool:
        return any(is_inside(path, folder) for folder in self._test_folders)

    def _is_above(self, path: PurePosixPath, owned: set[PurePosixPath]) -> bool:
        return set(path.parent.parts) == {".."} or any(is_inside(test, path.parent) for test in owned)

    def _is_beside(self, path: PurePosixPath, owned: set[PurePosixPath]) -> bool:
        """A helper or data file serves all the tests under the nearest folder that has any."""
        for folder in path.parents:
            if below := {test for test in self._all_owned if is_inside(test, folder)}:
                return not below.isdisjoint(owned)
        return False

    def _changes_pytest(self, path: PurePosixPath) -> bool:
        if path.name not in _SHARED_SETTINGS:
            return path.name in _PYTEST_FILES
        file = self._matrix.root / path
        before = repository.file_at(self._matrix, self._base_commit, file) or b""
        after = files.read(file, "pytest's settings") if file.is_file() else b""
        if path.suffix != ".toml":
            return b"pytest]" in before + after
        try:
            old, new = (_tools(text) for text in (before, after))
        except (TOMLKitError, UnicodeDecodeError):
            return True
        return bool(old.get("pytest") != new.get("pytest"))

    @functools.cached_property
    def _modules(self) -> dict[str, set[PurePosixPath]]:
        """The Python files of the test folders, by each name that one could be imported as."""
        modules = defaultdict(set)
        for folder in self._test_folders:
            for path in self._python_files(folder):
                for name in _names(path):
                    modules[name].add(path)
        return modules

    def _python_files(self, place: PurePosixPath) -> Iterator[PurePosixPath]:
        top = self._matrix.root / place
        for file in [top] if top.is_file() else files_in(top):
            if file.suffix == ".py" and file.is_file():
                yield PurePosixPath(file.relative_to(self._matrix.root))

    def _imports_of(self, suite: Suite) -> set[str]:
        """What its tests and their conftests import, and what that imports within the test folders."""
        if suite.name not in self._imported:
            owned = self._owned[suite.name]
            conftests = {folder / "conftest.py" for path in owned for folder in path.parents}
            scripts = {path for path in self._named[suite.name].places if path.suffix == ".py"}
            unread = {path for place in owned | conftests | scripts for path in self._python_files(place)}
            read: set[PurePosixPath] = set()
            names: set[str] = set()
            while unread:
                read |= unread
                names.update(name for path in unread for name in _imports(self._matrix.root, path))
                unread = {path for name in names for path in self._modules.get(name, ())} - read
            self._imported[suite.name] = names
        return self._imported[suite.name]


def _owned(matrix: Matrix, suite: Suite) -> Iterator[PurePosixPath]:
    for step in () if suite.fuzz else steps_of(suite):
        # A command that names no tests may run any.
        tests = step.tests or matrix.test_folders or _places_of_tests(matrix.root)
        yield from (PurePosixPath(test.partition("::")[0]) for test in tests)


def _places_of_tests(root: Path) -> set[str]:
    tests = (file.relative_to(root) for file in test_files_in(root))
    return {str(test.parent if test.parent.name else test) for test in tests}


def _tools(pyproject: bytes) -> Any:
    return tomlkit.parse(pyproject.decode("utf-8-sig")).unwrap().get("tool", {})


def _readers(matrix: Matrix) -> set[str]:
    return {family.reader.partition(":")[0] for family in matrix.kernels.values() if family.reader}


def _names(path: PurePosixPath) -> set[str]:
    """Any folder above it may be on sys.path."""
    parts = (path.parent if path.stem == "__init__" else path.with_suffix("")).parts
    return {".".join(parts[start:]) for start in range(len(parts))}


def _imports(root: Path, path: PurePosixPath) -> Iterator[str]:
    try:
        tree = ast.parse(files.read(root / path, "a test file"))
    except (SyntaxError, ValueError):  # It may be for a newer Python than this.
        yield _ANY_MODULE
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            named = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = [*path.parts[: -node.level], *filter(None, [node.module])]
            named = [".".join([*package, alias.name]) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named = [node.value] * _is_dotted_name(node.value)  # As pytest_plugins and import_module take.
        else:
            continue
        for parts in (name.split(".") for name in named):
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _is_dotted_name(text: str) -> bool:
    return "." in text and all(part.isidentifier() for part in text.split("."))
