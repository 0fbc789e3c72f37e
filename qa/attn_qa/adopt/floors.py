"""The counts that a suite's passing results support as its floors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from attn_qa.adopt.notes import listed
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite, document, loads
from attn_qa.matrix.editing import set_number
from attn_qa.model.job import JobKey, jobs
from attn_qa.model.passing import calling_counts
from attn_qa.model.result import Result
from attn_qa.model.suite import FLOORS
from attn_qa.results import ResultFolder

_NOT_THE_WHOLE_SUITE = {"extra_args", "unlocked"}


class NoCounts(QaError):
    pass


@dataclass(frozen=True)
class Counted:
    floors: dict[str, int]
    remarks: list[str]


def count(matrix: Matrix, suite: Suite, folder: ResultFolder) -> Counted:
    """Shards add up. Of variants and architectures, the least counts."""
    runs: dict[JobKey, list[Result | None]] = defaultdict(list)
    for job in (job for job in jobs(matrix) if job.suite.name == suite.name):
        ran = [result for result in folder.results.get(job.key, ()) if result.status != "not run"]
        runs[job.key._replace(shard=None)].append(ran[-1] if ran else None)
    complete = [_whole(matrix, key, results) for key, results in runs.items() if any(results)]
    if not complete:
        raise NoCounts(f"it has no result; run `nox -s {suite.name}`")
    floors = {"min_passed": min(sum(result.counts.passed for result in results) for results in complete)}
    for kernel in matrix.witnessed_kernels(suite)[:1]:
        counts = [calling_counts(suite, kernel, results) for results in complete]
        by_direction = len(suite.directions) > 1 and all(
            each.runs for results in complete for each in results
        )
        for name in counts[0] if by_direction else ["min_calling"]:
            floors[name] = min(each[name] for each in counts)
    remarks = []
    if absent := [key.title for key, results in runs.items() if not any(results)]:
        remarks.append(f"{listed(absent)} gave no result, and must reach these too")
    if any(result.matrix_hash != matrix.hash for results in complete for result in results):
        remarks.append("counted before the matrix last changed")
    return Counted(floors, remarks)


def _whole(matrix: Matrix, key: JobKey, results: list[Result | None]) -> list[Result]:
    present = [result for result in results if result]
    if len(present) < len(results):
        raise NoCounts(f"{key.title} has results of {len(present)} of its {len(results)} shards")
    for result in present:
        if result.status != "passed":
            raise NoCounts(f"{result.key.title} did not pass")
        if kinds := _NOT_THE_WHOLE_SUITE.intersection(each.kind for each in result.concessions):
            raise NoCounts(f"{result.key.title} ran with {listed(sorted(kinds))}, and not as the matrix says")
        if result.generation != matrix.generation(matrix.suites[key.suite]):
            raise NoCounts(f"{result.key.title} ran {result.generation}, which is no longer its generation")
    return present


def with_floors(text: str, matrix: Matrix, changes: Mapping[tuple[str, str], int]) -> str:
    """`changes` is by suite and field. A suite that would inherit a change by an anchor keeps its own."""
    wanted = _floors(matrix) | dict(changes)
    for _ in range(2 * len(wanted) + 1):
        found = _floors_in(text, matrix)
        if not (wrong := [key for key in wanted if found[key] != wanted[key]]):
            loads(text, matrix.path)
            return text
        suite, name = wrong[0]  # An anchor stands above its aliases, so the first never undoes a later one.
        text = set_number(text, suite, name, wanted[suite, name])
    raise QaError(
        f"{matrix.path}: its anchors tie the floors of several suites together; write them yourself"
    )


def _floors(matrix: Matrix) -> dict[tuple[str, str], int]:
    return {(suite.name, name): getattr(suite, name) for suite in matrix.suites.values() for name in FLOORS}


def _floors_in(text: str, matrix: Matrix) -> dict[tuple[str, str], int]:
    """Unchecked, since a suite with no kernel may inherit `min_calling` until it is given its own."""
    suites = document.parse(text, str(matrix.path)).plain()["suites"]
    return {(suite, name): record.get(name, 1) for suite, record in suites.items() for name in FLOORS}
