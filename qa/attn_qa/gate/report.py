"""The gate's verdict as a page, for the job summary and the terminal alike, and as annotations."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from attn_qa.gate.judge import Outcome, Verdict
from attn_qa.render import annotations, phrases
from attn_qa.render.page import Bad, Block, Cell, Code, Good, Heading, Paragraph, Table, Verbatim, markdown
from attn_qa.run.result import Result

_SHOWN_FAILURES = 10
_SHOWN_CHARACTERS = 2000
# GitHub drops a summary of more than 1 MiB whole.
_SUMMARY_BYTES = 1_000_000


def page(verdict: Verdict) -> Iterator[Block]:
    tally = Counter(outcome.status for outcome in verdict.outcomes)
    counts = ", ".join(f"{count} {status}" for status, count in tally.items())
    yield Heading(f"Gate {'passed' if verdict.passed else 'failed'}: {counts}")
    event = verdict.event
    yield Paragraph(("Commit ", Code(event.commit[:12]), f", for the tier {phrases.tiers([event.trigger])}."))
    if verdict.passed and not tally["passed"]:
        yield Paragraph("No suite is due in this tier, so none was run.")
    yield _grid(verdict)
    yield from (Verbatim(_clip(problem)) for problem in verdict.problems)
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


def job_summary(verdict: Verdict) -> str:
    parts, size = [], 0
    for block in page(verdict):
        text = markdown([block])
        size += len(text.encode()) + 1
        if size > _SUMMARY_BYTES:
            parts.append("The rest is in the job's log.\n")
            break
        parts.append(text)
    return "\n".join(parts)


def error_annotations(verdict: Verdict, folder: PurePosixPath, matrix_name: str) -> Iterator[str]:
    """Failing lines come first, since GitHub shows only ten errors of a step."""
    for outcome in verdict.outcomes:
        for failure in outcome.result.failures[:_SHOWN_FAILURES] if outcome.result else ():
            file = str(folder / failure.file) if failure.file else None
            title = f"{outcome.job.title}: {failure.test}"
            yield annotations.error(title, _clip(failure.message), file, failure.line)
    for outcome in verdict.outcomes:
        if outcome.problems:
            yield annotations.error(outcome.job.title, _clip("\n".join(outcome.problems)))
    for problem in verdict.problems:
        yield annotations.error("gate", _clip(problem))
    if verdict.unapproved_losses:
        title = f"Coverage lost: needs the label {verdict.coverage.label}"
        yield annotations.error(title, _clip("\n".join(verdict.coverage.losses)), str(folder / matrix_name))


def _grid(verdict: Verdict) -> Table:
    cells = {outcome.job.key: _cell(outcome) for outcome in verdict.outcomes}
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
    skips = [(f"{count} x ", Code(_clip(reason))) for reason, count in result.skip_reasons.items()]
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
    yield Verbatim("\n".join(map(_clip, outcome.problems)))
    failures = outcome.result.failures if outcome.result else ()
    for failure in failures[:_SHOWN_FAILURES]:
        place = f"{failure.file}:{failure.line}" if failure.line else failure.file
        yield Paragraph((Code(failure.test), " at ", Code(place)) if place else Code(failure.test))
        yield Verbatim(_clip(failure.message))
    if len(failures) > _SHOWN_FAILURES:
        yield Paragraph(f"{len(failures) - _SHOWN_FAILURES} more failures are in the result's JUnit file.")
    yield Paragraph(
        ("Repeat it with ", Code(outcome.result.command if outcome.result else outcome.job.command))
    )


def _clip(text: str) -> str:
    """Keep both ends: a message starts with what failed, and a log ends with why."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
