"""The gate's verdict as a page, for the job summary and the terminal alike.

A job summary may be cut short, so what failed comes first, and no list of a result's is shown whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from attn_qa.gate.due import BY_TIER
from attn_qa.gate.judge import Outcome, Verdict
from attn_qa.matrix import Matrix
from attn_qa.model.result import Result
from attn_qa.report import phrases, plan
from attn_qa.report.page import Bad, Block, Cell, Code, Good, Heading, Line, Paragraph, Table, Verbatim
from attn_qa.report.phrases import first_of
from attn_qa.report.text import clip

SHOWN_FAILURES = 10
_SHOWN_TESTS = 20
_COLUMNS = ("Job", "Hardware", "Versions", "Tests", "Kernel calls", "GPU minutes", "Concessions")


def page(matrix: Matrix, verdict: Verdict, warnings: Sequence[str] = ()) -> Iterator[Block]:
    yield from _headline(verdict)
    yield _grid(matrix, verdict)
    if failing := [outcome for outcome in verdict.outcomes if outcome.problems]:
        yield Table(("Did not pass", "First cause"), [[each.job.title, _cause(each)] for each in failing])
    if verdict.problems:
        yield Verbatim("\n".join(first_of(map(clip, verdict.problems), SHOWN_FAILURES)))
    if warnings:
        yield Verbatim("\n".join(f"warning: {warning}" for warning in warnings))
    if verdict.coverage.losses:
        yield Heading("Coverage lost against the base", 3)
        yield Verbatim("\n".join(map(clip, verdict.coverage.losses)))
        lead = "To approve this, add the label " if verdict.unapproved_losses else "Approved by the label "
        yield Paragraph((lead, Code(verdict.coverage.label), "."))
    for outcome in failing:
        yield from _problems(outcome)
        if verdict.event.from_fork and (secrets := plan.secrets(matrix, outcome.job.suite)):
            yield Paragraph(f"A fork's code gets no secrets, so this job had no {', '.join(secrets)}.")
    yield from _why(verdict)
    if ran := [(outcome, outcome.result) for outcome in verdict.outcomes if outcome.result]:
        yield Heading("What ran", 3)
        yield Table(_COLUMNS, [_evidence(matrix, *each) for each in ran])
    for each in ran:
        yield from _named_tests(matrix, *each)


def _headline(verdict: Verdict) -> Iterator[Block]:
    tally = Counter(outcome.status for outcome in verdict.outcomes)
    counts = ", ".join(f"{count} {status}" for status, count in tally.items())
    if verdict.unapproved_losses:
        counts += ", but coverage was lost"
    elif verdict.problems:
        counts += ", but see below"
    yield Heading(f"Gate {'passed' if verdict.passed else 'failed'}: {counts}")
    event = verdict.event
    yield Paragraph(("Commit ", Code(event.commit[:12]), f", for the tier {phrases.tiers([event.trigger])}."))
    if verdict.passed and not tally["passed"]:
        yield Paragraph("No suite is due, so none was run.")
    if results := [outcome.result for outcome in verdict.outcomes if outcome.result]:
        minutes = sum(result.gpu_minutes for result in results)
        flaky = sum(result.counts.flaky for result in results)
        yield Paragraph(f"In all: {minutes:.2f} GPU minutes, {flaky} flaky.")


def _grid(matrix: Matrix, verdict: Verdict) -> Table:
    """A row for each suite and variant, and a line in its cells for each shard."""
    rows: dict[tuple[str, str | None], dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in verdict.outcomes:
        key = outcome.job.key
        rows[key.suite, key.variant][key.architecture].append(outcome)
    architectures = dict.fromkeys(name for row in rows.values() for name in row)
    return Table(
        ["Suite", *architectures],
        [
            [phrases.suite(*name), *(_cell(matrix, row[architecture]) for architecture in architectures)]
            for name, row in rows.items()
        ],
    )


def _cell(matrix: Matrix, shards: list[Outcome]) -> Cell:
    if not any(outcome.problems or outcome.result for outcome in shards):
        return shards[0].status if shards else ""
    lines: list[Line] = []
    for outcome in shards:
        shard = f"{outcome.job.shard} " if outcome.job.shard else ""
        if outcome.problems or outcome.result is None:
            lines.append((shard, Bad(outcome.status)))
            continue
        notes = phrases.calling(matrix, outcome.job.suite, outcome.result)
        notes += ["with concessions"] if outcome.result.concessions else []
        lines.append((shard, Good(outcome.status), ", ".join([f" ({outcome.result.counts.passed})", *notes])))
    return lines


def _why(verdict: Verdict) -> Iterator[Block]:
    reasons = {name: why for name, why in verdict.due.items() if why != BY_TIER}
    if reasons:
        rows: list[list[Cell]] = [[Code(name), Code(clip(why))] for name, why in reasons.items()]
        yield Table(("Suite", "Due because"), rows)
    lacking: dict[str, list[str]] = defaultdict(list)
    for job in (outcome.job for outcome in verdict.outcomes):
        if job.suite.name in verdict.due and not job.covered:
            lacking[job.architecture.gpus_in_words or job.architecture.name].append(job.suite.name)
    for machine, suites in lacking.items():
        yield Paragraph(
            f"Not run on {machine}, as CI has no such runner: {', '.join(dict.fromkeys(suites))}."
        )


def _cause(outcome: Outcome) -> Cell:
    failures = outcome.result.failures if outcome.result else ()
    return Code(clip(failures[0].test if failures else outcome.problems[0], phrases.SHOWN_CHARACTERS))


def _problems(outcome: Outcome) -> Iterator[Block]:
    yield Heading(f"{outcome.job.title}: {outcome.status}", 3)
    yield Verbatim("\n".join(first_of(map(clip, outcome.problems), SHOWN_FAILURES)))
    failures = outcome.result.failures if outcome.result else ()
    for failure in failures[:SHOWN_FAILURES]:
        place = f"{failure.file}:{failure.line}" if failure.line else failure.file
        test = Code(clip(failure.test))
        yield Paragraph((test, " at ", Code(place)) if place else test)
        yield Verbatim(clip(failure.message))
    failed = max(len(failures), outcome.result.counts.failed) if outcome.result else 0
    if len(failures) > SHOWN_FAILURES:
        yield Paragraph(f"{failed - SHOWN_FAILURES} more failures are in the result's JUnit file.")
    command = outcome.result.command if outcome.result else outcome.job.command
    yield Paragraph(("Repeat it with ", Code(clip(command))))


def _evidence(matrix: Matrix, outcome: Outcome, result: Result) -> list[Cell]:
    calling = phrases.calling(matrix, outcome.job.suite, result)
    return [
        outcome.job.title,
        phrases.hardware(result),
        phrases.stack(result),
        [phrases.counts(result), *phrases.by_reason(result.skip_reasons)],
        [*calling, *phrases.kernel_calls(result), *phrases.verification(result)],
        f"{result.gpu_minutes:.2f}",
        phrases.concessions(result),
    ]


def _named_tests(matrix: Matrix, outcome: Outcome, result: Result) -> Iterator[Block]:
    lists = {"failed before they passed": result.flaky}
    for kernel in matrix.witnessed_kernels(outcome.job.suite)[:1]:
        lists[f"passed without calling {kernel.upper()}"] = result.not_calling
    for what, tests in lists.items():
        if tests:
            yield Heading(f"{outcome.job.title}: tests that {what} ({len(tests)})", 4)
            names = (clip(test, phrases.SHOWN_CHARACTERS) for test in tests)
            yield Verbatim("\n".join(first_of(names, _SHOWN_TESTS)))
