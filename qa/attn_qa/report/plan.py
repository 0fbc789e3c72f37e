"""The plan as JSON, for CI systems to read."""

import shlex
from typing import Any

from attn_qa.model.job import Job
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import Suite

FORMAT_VERSION = 1


def as_json(matrix: Matrix, planned: list[Job]) -> dict[str, Any]:
    """Suites with no runner stand apart, so that nothing that reads `jobs` can queue one."""
    return {
        "version": FORMAT_VERSION,
        "matrix_hash": matrix.hash,
        "checks": matrix.ci.checks,
        "submodules": matrix.ci.submodules,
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
        "runner": runner(matrix, job),
        "runner_group": job.architecture.group,
        "container": job.architecture.container,
        "when": job.when,
        "timeout_minutes": job.timeout_minutes,
        "command": command(job),
        "variant": job.variant,
        "shard": job.shard,
        "variables": variables(job),
        "secrets": secrets(matrix, job.suite),
        "launcher": job.architecture.launcher,
        "setup": job.architecture.setup,
        "container_options": job.architecture.container_options,
    }


def runner(matrix: Matrix, job: Job) -> tuple[str, ...]:
    """The default labels are those of the generated workflow, and mean nothing to another system."""
    has_labels = job.architecture.runner or matrix.ci.workflow != "none"
    return job.architecture.labels if has_labels else ()


def command(job: Job) -> str:
    """For a shell. `Job.command` is the same without the launcher, for a person at the machine."""
    settings = [f"{name}={shlex.quote(value)}" for name, value in job.key.variables.items()]
    return " ".join([*settings, launched(job, "nox", "-s", job.suite.name)])


def launched(job: Job, *words: str) -> str:
    return shlex.join([*job.architecture.launcher, *words])


def variables(job: Job) -> dict[str, str]:
    return job.architecture.variables | {"ATTN_QA_ARCHITECTURE": job.architecture.name} | job.key.variables


def secrets(matrix: Matrix, suite: Suite) -> list[str]:
    return [name for name, suites in matrix.ci.secrets.items() if suite.name in suites]
