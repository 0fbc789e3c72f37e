"""A suite that is not due cannot say that its lock has fallen behind, so the gate does."""

from collections.abc import Iterator

from attn_qa import envs
from attn_qa.envs.lock.bad_stacks import warnings
from attn_qa.envs.variants import each_variant
from attn_qa.matrix import Matrix


def stale_locks(matrix: Matrix) -> Iterator[str]:
    used = dict.fromkeys(name for suite in matrix.suites.values() for name in suite.environment)
    for varied, name in each_variant(matrix, list(used)):
        uv_lock = matrix.environments[name].uv_lock
        source = (
            (matrix.root / uv_lock).with_name("pyproject.toml")
            if uv_lock
            else matrix.root / "envs" / f"{name}.in"
        )
        if source.exists() and not matrix.environments[name].existing:  # Or nothing can fall behind.
            try:
                envs.current_lock(varied, name)
            except envs.BrokenEnvironment as error:
                yield str(error)


def bad_stacks(matrix: Matrix, environments: set[str]) -> list[str]:
    """Only a warning, but it may explain why a suite failed."""
    return [
        line
        for varied, name in each_variant(matrix)
        if name in environments
        for line in warnings(varied, name)
    ]
