"""The test files that a suite owns, and that the pytest inside its commands never looked at."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from attn_qa.matrix import Step
from attn_qa.matrix.ownership import test_files_in
from attn_qa.run.evidence import Evidence

_REASON = "not collected: no pytest of the command was given its file"
_DEFINES_A_TEST = re.compile(rb"^\s*(async +)?def +test", re.MULTILINE)


def note_files_left_out(root: Path, steps: Sequence[Step], runs: Sequence[Evidence]) -> None:
    """`runs` are those of `steps`, in one environment. A file that a command names may be a script."""
    seen = {Path(file).resolve() for run in runs for file in run.tests.test_files}
    seen |= {(root / name).resolve() for run in runs for name in run.tests.deselected}
    words = " ".join(word for step in steps for word in step.command or ())
    for step, run in zip(steps, runs, strict=False):
        for test in step.tests or () if run.is_command and run.tests.testing else ():
            path = root / test.partition("::")[0]
            for file in [path] if path.is_file() else test_files_in(path):
                name = os.path.relpath(file, root)
                if (
                    file.resolve() not in seen
                    and name not in words
                    and _DEFINES_A_TEST.search(file.read_bytes())
                ):
                    run.tests.add("deselected", {"tests": [name], "reason": _REASON})
