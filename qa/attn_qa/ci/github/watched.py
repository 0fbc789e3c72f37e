"""`attn-qa run` inside a job on GitHub: its report as the job's summary, and its faults as annotations."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from attn_qa import repository
from attn_qa.ci.github import annotations, job_summary
from attn_qa.errors import QaError
from attn_qa.process import say, unguarded
from attn_qa.report.page import Block
from attn_qa.report.text import clip

_SHOWN = 10  # GitHub shows no more errors of one step.


class Fault(NamedTuple):
    title: str
    message: str
    file: Path | None = None
    line: int | None = None


def is_scheduled() -> bool:
    return annotations.in_actions() and os.environ.get("GITHUB_EVENT_NAME") == "schedule"


def publish(page: Iterable[Block], faults: list[Fault]) -> None:
    """The runner reads stderr too, so stdout stays the command's."""
    if not annotations.in_actions():
        return
    for fault in faults[:_SHOWN]:
        line = annotations.error(fault.title, clip(fault.message), _in_the_checkout(fault.file), fault.line)
        print(line, file=unguarded(sys.stderr), flush=True)
    if not (file := job_summary.summary_file()):
        return
    try:
        job_summary.add_to(Path(file), page)
    except (QaError, OSError) as error:  # A container of the job's own may not reach the file.
        say(f"attn-qa: no job summary was written: {error}")


def _in_the_checkout(file: Path | None) -> str | None:
    root = repository.root_of(Path.cwd())
    if file is None or not file.resolve().is_relative_to(root):
        return None
    return str(file.resolve().relative_to(root))
