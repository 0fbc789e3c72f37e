"""Compare the matrix and its locks with those of the commit that the branch started from."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from attn_qa.gate import kernel_pins, locks
from attn_qa.gate.base import Base
from attn_qa.gate.losses import kept_environments, losses, successors
from attn_qa.matrix import Matrix

_DOUBT = "a loss cannot be ruled out"


@dataclass(frozen=True)
class Coverage:
    losses: tuple[str, ...]
    label: str  # The one that approves them.
    base: Matrix | None = None


def since(matrix: Matrix, base: Base | None) -> Coverage:
    if base and base.unreadable:
        loss = f"the base's matrix cannot be read, so {_DOUBT}: {base.unreadable}"
        return Coverage((loss,), matrix.ci.coverage_label)
    if base is None or base.matrix is None:
        return Coverage((), matrix.ci.coverage_label)
    found = [*losses(base.matrix, matrix), *_lock_losses(base.matrix, matrix, base.commit)]
    # The base's label, or a pull request could name one that it already has.
    return Coverage(tuple(dict.fromkeys(found)), base.matrix.ci.coverage_label, base.matrix)


def _lock_losses(base: Matrix, head: Matrix, commit: str) -> Iterator[str]:
    for name in kept_environments(base, head):
        packages = kernel_pins.kernel_packages(base, name)
        for variant, others in successors(base.environments[name], head.environments[name]):
            for path_of in locks.kinds(base.environments[name]):
                old = path_of(base.for_variant(variant), name)
                new = [path_of(head.for_variant(other), name) for other in others]
                found = [_compare(head, commit, old, path, packages) for path in new]
                yield from min(found, key=len, default=[])


def _compare(matrix: Matrix, commit: str, old: Path, new: Path, packages: set[str]) -> list[str]:
    shown = os.path.relpath(new, matrix.root)
    try:
        was, now = locks.builds(matrix, commit, old, new)
    except locks.NotComparable as error:
        return [f"{shown}: {error}, so {_DOUBT}"]
    return [] if was is None else [f"{shown}: {loss}" for loss in kernel_pins.losses(was, now, packages)]
