"""Decide the gate. Nothing here reads a file or prints."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from attn_qa.gate import repeats
from attn_qa.gate.coverage import Coverage
from attn_qa.gate.due import Due
from attn_qa.gate.event import Event
from attn_qa.matrix import Matrix
from attn_qa.model import passing
from attn_qa.model.job import Job, jobs
from attn_qa.model.result import Result
from attn_qa.results import ResultFolder

LockHashes = Mapping[tuple[str, str | None], str]  # By environment and variant.

_DRAFT = "the pull request is a draft, so no GPU job starts; mark it as ready for review"


@dataclass(frozen=True)
class Outcome:
    job: Job
    # A result's own status, or `missing`, `refused` (it passed, but does not count),
    # `not covered` (no runner) or `not due` (this event does not need it).
    status: str
    result: Result | None = None
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    event: Event
    outcomes: tuple[Outcome, ...]
    problems: tuple[str, ...]  # Those that belong to no one suite.
    coverage: Coverage
    due: Due

    @property
    def unapproved_losses(self) -> tuple[str, ...]:
        return () if self.event.has_label(self.coverage.label) else self.coverage.losses

    @property
    def passed(self) -> bool:
        return not (self.problems or self.unapproved_losses or any(o.problems for o in self.outcomes))


def judge(
    matrix: Matrix,
    event: Event,
    due: Due,
    folder: ResultFolder,
    lock_hashes: LockHashes,
    coverage: Coverage,
    stale_locks: Iterable[str],
) -> Verdict:
    planned = jobs(matrix)
    alone = (_outcome(matrix, job, event, due, folder, lock_hashes) for job in planned)
    outcomes = tuple(_with_whole_suites(matrix, alone))
    problems = [_DRAFT] if event.is_draft else []
    problems += [f"unreadable result: {cause}" for cause in folder.unreadable]
    problems += passing.missing_groups(outcome.result for outcome in outcomes if outcome.result)
    needed = [job for job in planned if job.suite.name in due]
    problems += _endings(needed, event)
    problems += stale_locks
    if needed and not any(job.covered for job in needed):
        problems.append("nothing was tested: no suite that is due has a runner; set one in the matrix")
    if coverage.base:
        hidden = sorted(set(repeats.losses(coverage.base, matrix, _passes(outcomes))))
        coverage = replace(coverage, losses=(*coverage.losses, *hidden))
    return Verdict(event, outcomes, tuple(problems), coverage, due)


def _passes(outcomes: Iterable[Outcome]) -> dict[str, list[list[Result]]]:
    """By suite: the shards of each architecture and variant on which it passed."""
    passes = defaultdict(list)
    for shards in _by_whole_suite(outcomes):
        if all(each.status == "passed" for each in shards):
            passes[shards[0].job.suite.name].append([each.result for each in shards if each.result])
    return passes


def _by_whole_suite(outcomes: Iterable[Outcome]) -> Iterator[list[Outcome]]:
    for _, group in itertools.groupby(outcomes, lambda outcome: outcome.job.key._replace(shard=None)):
        yield list(group)


def _outcome(
    matrix: Matrix, job: Job, event: Event, due: Due, folder: ResultFolder, locks: LockHashes
) -> Outcome:
    if not job.covered:
        return Outcome(job, "not covered")
    if job.suite.name not in due:
        return Outcome(job, "not due")
    if job.key not in folder.results:
        found = [
            name for name in matrix.architectures if job.key._replace(architecture=name) in folder.results
        ]
        others = f"; there is one from another architecture: {', '.join(found)}" if found else ""
        why = (*_held_back(matrix, job, event), f"its result is missing{others}")
        return Outcome(job, "missing", None, why)
    result = folder.results[job.key][-1]
    if result.status != "passed":
        reasons = [f"{result.status}: {reason}" for reason in result.reasons] or [result.status]
        return Outcome(job, result.status, result, (*reasons, *_origin(matrix, result, event)))
    problems = list(_origin(matrix, result, event))
    problems += _locks(job, result, locks)
    problems += passing.wrong_hardware(result, job.architecture)
    problems += _shortfalls(matrix, job, result)
    return Outcome(job, "refused" if problems else "passed", result, tuple(problems))


def _held_back(matrix: Matrix, job: Job, event: Event) -> Iterator[str]:
    endings = event.job_results or {}
    if not job.self_hosted or endings.get(event.pools.get(job.id, "")) != "skipped":
        return
    if event.is_draft:
        yield "it waits until the pull request is ready for review"
    elif failed := [name for name in event.other_jobs if endings.get(name) != "success"]:
        yield f"it starts only after {' and '.join(failed)} passed"
    elif event.from_fork:
        yield (
            "a fork's code reaches a self-hosted runner only when a maintainer adds the label "
            f"{matrix.ci.run_label}; after a push or another label, remove it and add it again"
        )


def _endings(needed: list[Job], event: Event) -> Iterator[str]:
    """A job can fail or be cancelled after it has uploaded a good result. One with no work may be skipped."""
    if event.job_results is None:
        return
    required = [*event.other_jobs, *(event.pools[job.id] for job in needed if job.covered)]
    for name in dict.fromkeys([*required, *event.job_results]):
        ending = event.job_results.get(name)
        may_rest = name not in required and name in event.pools.values()
        if ending is None:
            yield f"the workflow's gate does not wait for the job {name}; run `attn-qa workflow`"
        elif ending != "success" and not (ending == "skipped" and may_rest):
            yield f"the job {name} ended as {ending or 'unknown'}; expected success"


def _origin(matrix: Matrix, result: Result, event: Event) -> Iterator[str]:
    if result.commit != event.commit:
        yield f"from another commit: {result.commit or 'none is recorded'}; expected {event.commit}"
    if result.matrix_hash != matrix.hash:
        yield f"from another matrix: {result.matrix_hash[:12]}; expected {matrix.hash[:12]}"


def _locks(job: Job, result: Result, locks: LockHashes) -> Iterator[str]:
    used = {environment.name: environment.lock_hash for environment in result.environments}
    for name in job.suite.environment:
        if name not in used:
            yield f"it records no lock of the environment {name}"
        elif used[name] != locks[name, job.variant]:
            yield f"from another lock of {name}: {used[name][:12]}; expected {locks[name, job.variant][:12]}"


def _shortfalls(matrix: Matrix, job: Job, result: Result) -> Iterator[str]:
    """The word `passed` is not taken on trust: the figures beside it must bear it out."""
    suite = job.suite
    permitted = matrix.permitted_concessions(suite)
    for concession in result.concessions:
        if concession.kind not in permitted:
            yield f"the matrix does not permit the concession {concession.kind}: {concession.detail}"
    if 0 < len(result.gpus) < suite.gpus and "shared_gpu" not in permitted:
        yield f"it had {len(result.gpus)} of {suite.gpus} GPUs, and the matrix does not permit shared_gpu"
    if result.generation != matrix.generation(suite):
        yield f"it tested the generation {result.generation}; expected {matrix.generation(suite)}"
    if result.counts.failed or result.failures:
        yield "it says passed, but records failed tests"
    yield from passing.forbidden_skips(suite, result.skip_reasons)
    yield from passing.faults(matrix, suite, result)


def _with_whole_suites(matrix: Matrix, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Floors and witnesses hold for a suite's shards together, so each shard is refused if they do not."""
    for shards in _by_whole_suite(outcomes):
        results = [each.result for each in shards if each.result and each.result.status == "passed"]
        complete = len(results) == len(shards)
        found = tuple(passing.whole_suite(matrix, shards[0].job.suite, results)) if complete else ()
        for each in shards:
            yield replace(each, status="refused", problems=each.problems + found) if found else each
