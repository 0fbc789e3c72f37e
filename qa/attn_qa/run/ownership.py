"""The tests that a suite owns, and that its commands never ran."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from attn_qa.matrix import Step
from attn_qa.matrix.ownership import test_files_in
from attn_qa.run.evidence import Evidence

_REASON = "not collected: the command did not run it whole"
_DEFINES_A_TEST = re.compile(rb"^\s*(async +)?def +test", re.MULTILINE)


def note_tests_left_out(root: Path, steps: Sequence[Step], runs: Sequence[Evidence]) -> None:
    """`runs` are those of `steps`, in one environment. One of them may run what another owns."""
    seen = {Path(file).resolve() for run in runs for file in run.tests.test_files | run.calls.python_files}
    seen |= {(root / name).resolve() for run in runs for name in run.tests.deselected}
    collected = {test for run in runs for test in run.tests.collected}
    for step, run in zip(steps, runs, strict=False):
        if run.is_command and run.process.ok:
            for owned in step.tests or ():
                if not ("::" in owned and any(test.startswith(owned) for test in collected)):
                    for name in _unseen_files(root, root / owned.partition("::")[0], seen):
                        run.tests.add("deselected", {"tests": [name], "reason": _REASON})


def _unseen_files(root: Path, path: Path, seen: set[Path]) -> Iterator[str]:
    for file in [path] if path.is_file() else test_files_in(path):
        if file.resolve() not in seen and _DEFINES_A_TEST.search(file.read_bytes()):
            yield os.path.relpath(file, root)
