"""The `allowed_skips` that a suite starts with: those that its tests have today."""

import re
from collections.abc import Iterable, Sequence

from attn_qa.adopt.invocations import within
from attn_qa.adopt.placement import NAMES, Slot
from attn_qa.adopt.project import Project
from attn_qa.adopt.testfile import TestFile
from attn_qa.adopt.ways import Way

_MOST = 60  # Nobody would review a longer list, and on a GPU each entry can hide a kernel's failure.
_ABSENT = re.compile(r"requir|need|install|availab|found|import|\bno\b|\bonly\b", re.IGNORECASE)
_A_GPU = re.compile(r"cuda|gpu", re.IGNORECASE)
_A_CERTAIN_GPU = re.compile(
    r"multi|count|\d|two|several|capab|hopper|blackwell|ampere|memory|version|enough|rocm|amd", re.IGNORECASE
)
_A_CERTAIN_KERNEL = re.compile(r"support|version|[<>]|\d\.\d")


def allowed_skips(
    project: Project,
    name: str,
    slot: Slot,
    ways: Iterable[Way],
    tests: Sequence[TestFile],
    paths: Sequence[str],
) -> list[str]:
    found = {reason for test in tests for reason in test.skips if len(reason) > 3 and reason.isprintable()}
    found = {reason for reason in found if not _defeats_the_suite(slot, reason)}
    reasons = sorted(reason for reason in found if not any(other in reason for other in found - {reason}))
    if len(reasons) > _MOST and slot.environment != "cpu":
        project.notes.needed.append(
            f"The tests of {name} can skip for {len(reasons)} reasons. "
            "Its first run names those that occur: put the right ones in its allowed_skips."
        )
        reasons = []
    default = project.settings.selection.keywords
    options = [option for way in ways for option in (("-m", way.markers), ("-k", way.keywords or default))]
    left_out = [f"deselected by {flag} {expression}" for flag, expression in options if expression]
    owned = [test for test in project.sources.tests if within(test.path, paths)]
    if "collect_ignore" in project.sources.testing_text or not all(test.collected for test in owned):
        left_out.append("ignored at collection")
    return list(dict.fromkeys([*left_out, *reasons]))


def _defeats_the_suite(slot: Slot, reason: str) -> bool:
    """Whether it says that the suite's own GPU or kernel is missing."""
    if slot.environment == "cpu" or not _ABSENT.search(reason):
        return False
    if named := [generation for generation, name in NAMES.items() if name.search(reason)]:
        return slot.generation in named and not _A_CERTAIN_KERNEL.search(reason)
    return bool(_A_GPU.search(reason)) and not _A_CERTAIN_GPU.search(reason)
