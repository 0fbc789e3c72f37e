"""The workflow has one job for each kind of machine. The plan fills it with the suites that are due."""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from attn_qa.matrix import Matrix
from attn_qa.model.job import Job, jobs
from attn_qa.report import plan

_MOST_JOBS = 256  # In one of GitHub's matrices.


@dataclass(frozen=True)
class Pool:
    """Jobs that share an architecture and their secrets, since a runner gets each one that its job names."""

    id: str
    jobs: tuple[Job, ...]


def pools(matrix: Matrix) -> list[Pool]:
    alike: dict[tuple[str, ...], list[Job]] = defaultdict(list)
    for job in jobs(matrix):
        if job.covered:
            alike[job.architecture.name, *plan.secrets(matrix, job.suite)].append(job)
    found = []
    for name in matrix.architectures:
        numbers = itertools.chain([""], (f"--{number}" for number in itertools.count(2)))
        for members in (alike[key] for key in sorted(alike) if key[0] == name):
            for start in range(0, len(members), _MOST_JOBS):
                found.append(Pool(f"on-{name}{next(numbers)}", tuple(members[start : start + _MOST_JOBS])))
    return found


def outputs(matrix: Matrix, due: Collection[str]) -> str:
    """Lines for GITHUB_OUTPUT. A pool with nothing to do has none."""
    lines = []
    for pool in pools(matrix):
        if entries := [_entry(job) for job in pool.jobs if job.suite.name in due]:
            lines.append(f"{pool.id}={json.dumps(entries)}\n")
    return "".join(lines)


def _entry(job: Job) -> dict[str, str | int]:
    return {
        "id": job.id,
        "title": job.title,
        "suite": job.suite.name,
        "variant": job.variant or "",
        "shard": job.shard or "",
        "minutes": job.timeout_minutes,
        "cache": "-".join(filter(None, [*job.suite.environment, job.variant])),
    }
