"""An environment's locks, as they were in the base and as they are."""

from collections.abc import Callable
from pathlib import Path

from attn_qa import repository
from attn_qa.envs.lock.locks import adds_to_uv_lock, lock_path, own_lock_path
from attn_qa.errors import QaError
from attn_qa.gate.kernel_pins import Builds, read_builds
from attn_qa.matrix import Environment, Matrix


class NotComparable(QaError):
    """What has become of the lock's packages cannot be told."""


def kinds(environment: Environment) -> list[Callable[[Matrix, str], Path]]:
    """What finds each of its locks."""
    if environment.existing:
        return []
    return [lock_path, own_lock_path] if adds_to_uv_lock(environment) else [lock_path]


def builds(matrix: Matrix, commit: str, old: Path, new: Path) -> tuple[Builds | None, Builds]:
    """The first is None for a lock that is new. Both are empty if nothing has changed."""
    before = repository.file_at(matrix, commit, old)
    after = new.read_bytes() if new.exists() else None
    if before is None and repository.submodule_moved(matrix, commit, old):
        raise NotComparable("its submodule has moved")
    if before == after or (before is None and repository.is_in_submodule(matrix, old)):
        return {}, {}
    if after is None:
        raise NotComparable("the lock is gone")
    try:
        was = None if before is None else read_builds(before, old, matrix.root)
        return was, read_builds(after, new, matrix.root)
    except QaError as error:
        raise NotComparable(f"it cannot be compared with the base's: {error}") from None


def current(matrix: Matrix, path: Path) -> Builds:
    """Empty for a lock that is missing or garbled, which other checks report."""
    try:
        return read_builds(path.read_bytes(), path, matrix.root)
    except (OSError, QaError):
        return {}
