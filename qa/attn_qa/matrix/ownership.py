"""Compare the suites with the files on disk."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from attn_qa.model import globs
from attn_qa.model.matrix import Matrix
from attn_qa.model.violation import Violation

_TEST_FILES = ("test_*.py", "*_test.py")


def violations(matrix: Matrix) -> Iterator[Violation]:
    yield from _unmatched_paths(matrix)
    owned: set[Path] = set()
    for suite in matrix.suites.values():
        for name in suite.environment:  # A command owns the files that it names.
            words = (
                word for step in suite.steps_in(name) if step.command for word in step.command + step.args
            )
            owned.update(Path(word) for word in words if word.endswith(".py"))
        for test in suite.owned_tests:
            path = Path(test.partition("::")[0])
            owned.add(path)
            if not (matrix.root / path).exists():
                field = "tests" if test in suite.tests else "steps"
                yield ("suites", suite.name, field), f"{path} does not exist; expected a test folder or file"
    declared = "test_folders" in matrix.model_fields_set
    for folder in matrix.test_folders:
        if declared and not (matrix.root / folder).is_dir():
            yield ("test_folders",), f"{folder} does not exist; expected a folder"
        for file in sorted(test_files_in(matrix.root / folder)):
            path = file.relative_to(matrix.root)
            if owned.isdisjoint([path, *path.parents]):
                message = f"no suite owns {path}; add it, or its folder, to a suite's tests"
                yield ("test_folders" if declared else "suites",), message


def _unmatched_paths(matrix: Matrix) -> Iterator[Violation]:
    """A misspelt glob, or one whose folder has moved, would never make its suite due."""
    has_file = functools.cache(lambda glob: _has_file(matrix.root, glob))
    for suite in matrix.suites.values():
        for glob in suite.paths:
            if not glob.startswith("!") and not has_file(glob):
                yield ("suites", suite.name, "paths"), f"{glob} matches no file; correct it, or remove it"


def _has_file(root: Path, glob: str) -> bool:
    top = root / globs.fixed_folder(glob)
    nearest = next(folder for folder in (top, *top.parents) if folder.is_dir())
    if not any(nearest.iterdir()):  # A submodule that is not checked out.
        return True
    for folder, children, files in os.walk(top):
        if any(globs.matches([glob], os.path.relpath(f"{folder}/{name}", root)) for name in children + files):
            return True
    return False


def is_test_file(path: PurePath) -> bool:
    return any(map(path.match, _TEST_FILES))


def test_files_in(top: Path) -> Iterator[Path]:
    return filter(is_test_file, files_in(top))


def files_in(top: Path) -> Iterator[Path]:
    """As pytest looks for them: not in hidden folders or venvs."""
    for folder, children, files in os.walk(top):
        if "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = [name for name in children if not name.startswith(".")]
        yield from (Path(folder, name) for name in files)
