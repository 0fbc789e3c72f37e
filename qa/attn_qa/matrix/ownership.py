"""Compare the suites with the test files on disk."""

from collections.abc import Iterator
from pathlib import Path

from attn_qa.matrix.records import Matrix
from attn_qa.matrix.rules import Violation

_TEST_FILES = ("test_*.py", "*_test.py")


def violations(matrix: Matrix) -> Iterator[Violation]:
    owned = set()
    for suite in matrix.suites.values():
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
        for file in sorted({file for name in _TEST_FILES for file in (matrix.root / folder).rglob(name)}):
            path = file.relative_to(matrix.root)
            if owned.isdisjoint([path, *path.parents]):
                message = f"no suite owns {path}; add it, or its folder, to a suite's tests"
                yield ("test_folders" if declared else "suites",), message
