"""What CI shows of a run: a page, and the faults that point at lines."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from attn_qa.ci.github.watched import Fault
from attn_qa.report.page import Block, Code, Heading, Paragraph, Table
from attn_qa.report.text import clip
from attn_qa.run.calls import Calls
from attn_qa.run.outcomes import Outcomes
from attn_qa.watch.report import Report

_SHOWN = 20


def page(report: Report, tests: Outcomes, body: Sequence[Block]) -> Iterator[Block]:
    """`body` is what the terminal shows, where the command's own output has said the rest."""
    yield Heading(f"attn-qa run: {'passed' if report.passed else 'failed'}")
    yield Paragraph(Code(clip(shlex.join(report.command))))
    if tests.testing:
        counts = {"passed": tests.passed, "failed": tests.failures, "skipped": tests.skipped}
        yield Paragraph("Tests: " + ", ".join(f"{len(names)} {word}" for word, names in counts.items()))
    yield from body[:-1]  # The heading has the verdict.
    if failures := list(tests.failures.values())[:_SHOWN]:
        rows = [[Code(each.test), Code(clip(each.message.partition("\n")[0]))] for each in failures]
        yield Table(["Failed", "Message"], rows)
    if commonest := sorted(tests.left_out.items(), key=lambda each: -len(each[1]))[:_SHOWN]:
        yield Table(["Left out", "Reason"], [[str(len(names)), Code(clip(why))] for why, names in commonest])


def faults(report: Report, calls: Calls, tests: Outcomes) -> Iterator[Fault]:
    """What only the witness knows comes first, since few are shown."""
    for wrong in calls.wrong[:3]:
        file, _, line = (wrong.line or "").rpartition(":")
        place = (Path(file), int(line)) if file else (None, None)
        yield Fault(f"Wrong answer from {wrong.kernel}", str(wrong), *place)
    for problem in report.problems:
        yield Fault("attn-qa run", problem)
    for failure in tests.failures.values():
        source = Path(tests.root, failure.file) if failure.file else None
        yield Fault(failure.test, failure.message, source, failure.line)
