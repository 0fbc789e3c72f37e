"""The gate's verdict as a page, for the job summary and the terminal alike."""

from collections import Counter
from collections.abc import Iterator

from attn_qa.gate.judge import Outcome, Verdict
from attn_qa.model.result import Result
from attn_qa.report import phrases
from attn_qa.report.page import Bad, Block, Cell, Code, Good, Heading, Paragraph, Table, Verbatim

SHOWN_FAILURES = 10
_SHOWN_CHARACTERS = 2000


def page(verdict: Verdict) -> Iterator[Block]:
    tally = Counter(outcome.status for outcome in verdict.outcomes)
    counts = ", ".join(f"{count} {status}" for status, count in tally.items())
    yield Heading(f"Gate {'passed' if verdict.passed else 'failed'}: {counts}")
    event = verdict.event
    yield Paragraph(("Commit ", Code(event.commit[:12]), f", for the tier {phrases.tiers([event.trigger])}."))
    if verdict.passed and not tally["passed"]:
        yield Paragraph("No suite is due in this tier, so none was run.")
    yield _grid(verdict)
    yield from (Verbatim(clip(problem)) for problem in verdict.problems)
    if verdict.coverage.losses:
        yield Heading("Coverage lost against the base", 3)
        yield Verbatim("\n".join(verdict.coverage.losses))
        lead = "To approve this, add the label " if verdict.unapproved_losses else "Approved by the label "
        yield Paragraph((lead, Code(verdict.coverage.label), "."))
    if rows := [_evidence(o, o.result) for o in verdict.outcomes if o.result]:
        yield Heading("What ran", 3)
        yield Table(("Job", "Hardware", "Versions", "Tests", "Kernel calls", "Concessions"), rows)
    for outcome in verdict.outcomes:
        if outcome.problems:
            yield from _problems(outcome)


def _grid(verdict: Verdict) -> Table:
    cells = {outcome.job.key[:2]: _cell(outcome) for outcome in verdict.outcomes}
    suites = dict.fromkeys(suite for suite, _ in cells)
    architectures = dict.fromkeys(architecture for _, architecture in cells)
    rows = [[Code(suite), *(cells.get((suite, name), "") for name in architectures)] for suite in suites]
    return Table(["Suite", *architectures], rows)


def _cell(outcome: Outcome) -> Cell:
    if outcome.problems:
        return Bad(outcome.status)
    if outcome.result is None:
        return outcome.status
    conceded = ", with concessions" if outcome.result.concessions else ""
    return Good(outcome.status), f" ({outcome.result.counts.passed}){conceded}"


def _evidence(outcome: Outcome, result: Result) -> list[Cell]:
    skips = [(f"{count} x ", Code(clip(reason))) for reason, count in result.skip_reasons.items()]
    return [
        outcome.job.title,
        phrases.hardware(result),
        phrases.stack(result),
        [phrases.counts(result), *skips],
        phrases.kernel_calls(result),
        phrases.concessions(result),
    ]


def _problems(outcome: Outcome) -> Iterator[Block]:
    yield Heading(f"{outcome.job.title}: {outcome.status}", 3)
    yield Verbatim("\n".join(map(clip, outcome.problems)))
    failures = outcome.result.failures if outcome.result else ()
    for failure in failures[:SHOWN_FAILURES]:
        place = f"{failure.file}:{failure.line}" if failure.line else failure.file
        yield Paragraph((Code(failure.test), " at ", Code(place)) if place else Code(failure.test))
        yield Verbatim(clip(failure.message))
    if len(failures) > SHOWN_FAILURES:
        yield Paragraph(f"{len(failures) - SHOWN_FAILURES} more failures are in the result's JUnit file.")
    yield Paragraph(
        ("Repeat it with ", Code(outcome.result.command if outcome.result else outcome.job.command))
    )


def clip(text: str) -> str:
    """Keep both ends: a message starts with what failed, and a log ends with why."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
