"""Which suite last passed on which real hardware, from result files alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC

from attn_qa.matrix import Matrix
from attn_qa.model.job import Job, jobs
from attn_qa.model.passing import wrong_hardware
from attn_qa.model.result import Result
from attn_qa.report import phrases
from attn_qa.report.page import Bad, Block, Cell, Code, Heading, Line, Paragraph, Table
from attn_qa.results import ResultFolder

# A run with either of these was not the suite.
_NOT_THE_SUITE = {"extra_args", "unlocked"}


def hardware_page(matrix: Matrix, folder: ResultFolder, lock_hashes: Mapping[str, str]) -> Iterator[Block]:
    runs = [(job, _runs(matrix, job, folder)) for job in jobs(matrix)]
    passes = {job.key: result for job, results in runs for result in results if result.status == "passed"}

    yield Heading("No pass on record")
    never = [(job, results) for job, results in runs if job.architecture.needs_gpu and job.key not in passes]
    if never:
        yield Paragraph("No pass on such a GPU is on record. Take each as never having passed there.")
        yield Table(("Suite", "Architecture", "Status"), [_never(job, results) for job, results in never])
    else:
        yield Paragraph("None: every suite that needs a GPU has passed on each of its architectures.")

    yield Heading("Last passes")
    passed = [(job, passes[job.key], results[-1]) for job, results in runs if job.key in passes]
    if passed:
        columns = ("Suite", "Architecture", "Last passed", "Hardware", "Versions", "Tests", "Kernel calls")
        yield Table((*columns, "Concessions"), [_pass(*entry, lock_hashes) for entry in passed])
    else:
        yield Paragraph("None is on record.")
    if others := [job.title for job, _ in runs if not job.architecture.needs_gpu and job.key not in passes]:
        yield Paragraph(f"These need no GPU, and have no pass on record: {', '.join(others)}.")

    conceded: dict[tuple[str, str], list[Line]] = defaultdict(list)
    for job, result, _ in passed:
        for concession in result.concessions:
            conceded[concession.kind, concession.detail].append(job.title)
    if conceded:
        yield Heading("Concessions")
        yield Paragraph("How these passes fell short of what the matrix describes.")
        rows: list[list[Cell]] = [[kind, Code(text), conceded[kind, text]] for kind, text in sorted(conceded)]
        yield Table(("Concession", "Detail", "Runs"), rows)


def _runs(matrix: Matrix, job: Job, folder: ResultFolder) -> list[Result]:
    """The whole runs of this suite and generation on a machine that fits, the newest last."""
    return [
        result
        for result in folder.results.get(job.key, ())
        if result.generation == matrix.generation(job.suite)
        and not any(wrong_hardware(result, job.architecture))
        and _NOT_THE_SUITE.isdisjoint(concession.kind for concession in result.concessions)
    ]


def _never(job: Job, results: list[Result]) -> list[Cell]:
    status: list[Line] = [Bad("no pass on record")]
    if results:
        status.append(f"last run: {results[-1].status}, {_day(results[-1])}")
    if not job.covered:
        status.append("CI has no such runner")
    return [Code(job.suite.name), phrases.architecture(job.architecture), status]


def _pass(job: Job, result: Result, newest: Result, lock_hashes: Mapping[str, str]) -> list[Cell]:
    when: list[Line] = [_day(result), Code(result.commit[:12]) if result.commit else "no commit recorded"]
    used = {environment.name: environment.lock_hash for environment in result.environments}
    if any(used.get(name) != lock_hashes[name] for name in job.suite.environment):
        when.append("its lock has changed since")
    if newest is not result:
        when.append(Bad(f"a later run: {newest.status}, {_day(newest)}"))
    return [
        Code(job.suite.name),
        phrases.architecture(job.architecture),
        when,
        phrases.hardware(result),
        phrases.stack(result),
        phrases.counts(result),
        phrases.kernel_calls(result),
        ", ".join(dict.fromkeys(concession.kind for concession in result.concessions)) or "none",
    ]


def _day(result: Result) -> str:
    return result.finished.astimezone(UTC).date().isoformat()
