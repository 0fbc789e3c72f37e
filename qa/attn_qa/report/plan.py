"""The plan as JSON, for CI systems to read."""

from typing import Any

from attn_qa.model.job import Job
from attn_qa.model.matrix import Matrix

FORMAT_VERSION = 1


def as_json(matrix: Matrix, planned: list[Job]) -> dict[str, Any]:
    """Suites with no runner stand apart, so that nothing that reads `jobs` can queue one."""
    return {
        "version": FORMAT_VERSION,
        "matrix_hash": matrix.hash,
        "jobs": [_entry(matrix, job) for job in planned if job.covered],
        "not_covered": [_entry(matrix, job) for job in planned if not job.covered],
    }


def _entry(matrix: Matrix, job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "suite": job.suite.name,
        "level": job.suite.level,
        "generation": matrix.generation(job.suite),
        "environments": job.suite.environment,
        "context_parallel": job.suite.context_parallel,
        "architecture": job.architecture.name,
        "capability": job.architecture.capability,
        "gpus": job.suite.gpus if job.architecture.needs_gpu else 0,
        "runner": job.architecture.labels,
        "container": job.architecture.container,
        "when": job.when,
        "timeout_minutes": job.timeout_minutes,
        "command": job.command,
    }
