"""Compare the matrix and its locks with those of the commit that the branch started from."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from attn_qa import repository
from attn_qa.envs.lock.locks import adds_to_uv_lock, lock_path, own_lock_path
from attn_qa.errors import QaError
from attn_qa.gate import kernel_pins
from attn_qa.gate.losses import kept_environments, losses, successors
from attn_qa.matrix import Matrix, MatrixError, loads

_DOUBT = "so a loss cannot be ruled out"


@dataclass(frozen=True)
class Coverage:
    losses: tuple[str, ...]
    label: str  # The one that approves them.
    base: Matrix | None = None


def since(matrix: Matrix, revision: str | None, workflow: Path) -> Coverage:
    if revision is None:
        return Coverage((), matrix.ci.coverage_label)
    start = repository.merge_base(matrix, revision)
    try:
        base = _base(matrix, start, workflow)
    except MatrixError as error:
        return Coverage((f"the base's matrix cannot be read, {_DOUBT}: {error}",), matrix.ci.coverage_label)
    if base is None:
        return Coverage((), matrix.ci.coverage_label)
    found = [*losses(base, matrix), *_lock_losses(base, matrix, start)]
    # The base's label, or a pull request could name one that it already has.
    return Coverage(tuple(dict.fromkeys(found)), base.ci.coverage_label, base)


def _base(matrix: Matrix, revision: str, workflow: Path) -> Matrix | None:
    """None only for the pull request that brings attn-qa in."""
    if (text := repository.file_at(matrix, revision, matrix.path)) is not None:
        return loads(text, matrix.path)
    noxfile = repository.file_at(matrix, revision, matrix.root / "noxfile.py") or b""
    if b"attn_qa" in noxfile or repository.file_at(matrix, revision, workflow) is not None:
        raise MatrixError(f"the base uses attn-qa but has no {matrix.path.name}; was the matrix renamed?")
    return None


def _lock_losses(base: Matrix, head: Matrix, revision: str) -> Iterator[str]:
    for name in kept_environments(base, head):
        packages = kernel_pins.kernel_packages(base, name)
        kinds = [lock_path, own_lock_path] if adds_to_uv_lock(base.environments[name]) else [lock_path]
        variants = successors(base.environments[name], head.environments[name])
        for path_of, (variant, others) in itertools.product(kinds, variants):
            old = path_of(base.for_variant(variant), name)
            new = [path_of(head.for_variant(other), name) for other in others]
            found = [_compare_locks(head, revision, old, path, packages) for path in new]
            yield from min(found, key=len, default=[])


def _compare_locks(matrix: Matrix, revision: str, old: Path, new: Path, packages: set[str]) -> list[str]:
    shown = os.path.relpath(new, matrix.root)
    if (before := repository.file_at(matrix, revision, old)) is None:
        moved = repository.submodule_moved(matrix, revision, old)
        return [f"{shown}: its submodule has moved, {_DOUBT}"] if moved else []
    if not new.exists():
        return [f"{shown}: the lock is gone"]
    if (after := new.read_bytes()) == before:
        return []
    try:
        was, now = (kernel_pins.read_builds(*lock, matrix.root) for lock in ((before, old), (after, new)))
    except QaError as error:
        return [f"{shown}: it cannot be compared with the base's, {_DOUBT}: {error}"]
    return [f"{shown}: {loss}" for loss in kernel_pins.losses(was, now, packages)]
