"""Compare the suites with the test files on disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from attn_qa.model.matrix import Matrix
from attn_qa.model.violation import Violation

_TEST_FILES = ("test_*.py", "*_test.py")


def violations(matrix: Matrix) -> Iterator[Violation]:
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


def test_files_in(top: Path) -> Iterator[Path]:
    """As pytest looks for them: not in hidden folders or venvs."""
    for folder, children, files in os.walk(top):
        if "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = [name for name in children if not name.startswith(".")]
        paths = (Path(folder, name) for name in files)
        yield from (path for path in paths if any(map(path.match, _TEST_FILES)))
