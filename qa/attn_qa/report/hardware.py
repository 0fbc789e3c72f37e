"""Which suite last passed on which real hardware, from result files alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC

from attn_qa import envs, masking
from attn_qa.matrix import Matrix
from attn_qa.model import passing
from attn_qa.model.job import Job, JobKey, jobs
from attn_qa.model.result import Result
from attn_qa.report import phrases
from attn_qa.report.page import Bad, Block, Cell, Code, Heading, Line, Paragraph, Table
from attn_qa.results import ResultFolder

# A run with either of these was not the suite.
_NOT_THE_SUITE = {"extra_args", "unlocked"}


@dataclass(frozen=True)
class _History:
    job: Job  # With no shard: only the whole suite can pass.
    runs: list[Result]  # The newest last.
    last_pass: list[Result]  # One result, or one for each shard. Empty if there is none.


def hardware_page(matrix: Matrix, folder: ResultFolder) -> Iterator[Block]:
    by_architecture: dict[str, list[_History]] = {name: [] for name in matrix.architectures}
    for history in _histories(matrix, folder):
        by_architecture[history.job.key.architecture].append(history)
    groups = [histories for histories in by_architecture.values() if histories]

    yield Heading("At a glance")
    yield Table(("Architecture", "Passed", "On", "No pass on record"), [_glance(each) for each in groups])

    yield Heading("Last passes")
    passed = [result for histories in groups for history in histories for result in history.last_pass]
    if not passed:
        yield Paragraph("None is on record.")
    for histories in groups:
        yield from _last_passes(matrix, histories)

    lacking: dict[str, list[Line]] = defaultdict(list)
    for result in passed:
        for concession in result.concessions:
            if concession.kind == "cut_down_wheel":
                lacking[concession.detail].append(result.key.title)
    if lacking:
        yield Heading("Cut-down builds")
        yield Paragraph("These passes say nothing of the features that their builds lacked.")
        rows: list[list[Cell]] = [[Code(build), lacking[build]] for build in sorted(lacking)]
        yield Table(("Build", "Runs"), rows)


def _histories(matrix: Matrix, folder: ResultFolder) -> Iterator[_History]:
    results: dict[JobKey, list[Result]] = defaultdict(list)
    for key, runs in folder.results.items():
        results[key._replace(shard=None)] += map(masking.mask_record, runs)
    whole_jobs = (replace(job, shard=None) for job in jobs(matrix))
    for key, job in {job.key: job for job in whole_jobs}.items():
        runs = [result for result in results[key] if _is_the_suite(matrix, job, result)]
        runs.sort(key=lambda result: (result.finished, result.status != "passed"))
        yield _History(job, runs, _last_pass(matrix, job, runs))


def _is_the_suite(matrix: Matrix, job: Job, result: Result) -> bool:
    """A run of this suite and generation, on a machine that fits."""
    return (
        result.generation == matrix.generation(job.suite)
        and not any(passing.wrong_hardware(result, job.architecture))
        and _NOT_THE_SUITE.isdisjoint(concession.kind for concession in result.concessions)
    )


def _last_pass(matrix: Matrix, job: Job, runs: list[Result]) -> list[Result]:
    last: list[Result] = []
    shards: dict[tuple[str | None, str, str], dict[str, Result]] = defaultdict(dict)
    for result in runs:
        if result.status != "passed":
            continue
        if result.shard is None:
            last = [result]
            continue
        count = result.shard.partition("/")[2]
        same_run = shards[result.commit, result.matrix_hash, count]
        same_run[result.shard] = result
        together = [same_run[each] for each in sorted(same_run, key=lambda shard: (len(shard), shard))]
        # One shard's pass says nothing of these rules. Floors that were set later do not undo a pass.
        rules = passing.whole_suite if result.matrix_hash == matrix.hash else passing.unwitnessed
        if str(len(together)) == count and not any(rules(matrix, job.suite, together)):
            last = together
    return last


def _glance(histories: list[_History]) -> list[Cell]:
    """The row of one architecture."""
    first = histories[0].job
    architecture: list[Line] = [phrases.architecture(first.architecture)]
    if not first.covered:
        architecture.append("CI has no such runner")
    passed = sum(bool(history.last_pass) for history in histories)
    results = [result for history in histories for result in history.last_pass]
    unproven: list[Line] = []
    for history in histories:
        if not history.last_pass:
            job = history.job
            unproven.append(Code(f"{job.suite.name} ({job.variant})" if job.variant else job.suite.name))
            unproven += (Bad(f"last run: {_ending(result)}") for result in history.runs[-1:])
    gpus = _gpus(results) if first.architecture.needs_gpu else "no GPU"
    return [architecture, f"{passed} of {len(histories)}", gpus, unproven]


def _last_passes(matrix: Matrix, histories: list[_History]) -> Iterator[Block]:
    """The section of one architecture, if anything has passed there."""
    architecture = histories[0].job.architecture
    rows = [_pass(matrix, history, result) for history in histories for result in history.last_pass]
    if rows:
        yield Heading(architecture.name, level=3)
        gpu = ["GPU"] if architecture.needs_gpu else []
        yield Table(["Suite", "Last passed", "Tests", "Concessions", *gpu], rows)


def _gpus(results: list[Result]) -> list[Line]:
    return list(dict.fromkeys(gpu.name for result in results for gpu in result.gpus))


def _pass(matrix: Matrix, history: _History, result: Result) -> list[Cell]:
    job = history.job
    when: list[Line] = [_day(result), Code(result.commit[:12]) if result.commit else "no commit recorded"]
    used = {environment.name: environment.lock_hash for environment in result.environments}
    varied = matrix.for_variant(job.variant)
    if any(used.get(name) != envs.lock_hash(varied, name) for name in job.suite.environment):
        when.append("its lock has changed since")
    later = history.runs[max(map(history.runs.index, history.last_pass)) :]
    if failed := [run for run in later if run.status != "passed"]:
        when.append(Bad(f"a later run: {_ending(failed[-1])}"))
    calling = [] if result.calling is None else phrases.calling(matrix, job.suite, result)
    row: list[Cell] = [
        phrases.suite(job.suite.name, job.variant, result.shard),
        when,
        [phrases.counts(result), *calling],
        ", ".join(dict.fromkeys(concession.kind for concession in result.concessions)) or "none",
    ]
    if job.architecture.needs_gpu:
        row.append(_gpus([result]))
    return row


def _ending(result: Result) -> str:
    shard = f"shard {result.shard} " if result.shard else ""
    return f"{shard}{result.status}, {_day(result)}"


def _day(result: Result) -> str:
    return result.finished.astimezone(UTC).date().isoformat()
