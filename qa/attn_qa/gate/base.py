"""The commit that a branch started from, and its matrix."""

from dataclasses import dataclass
from pathlib import Path

from attn_qa import repository
from attn_qa.matrix import Matrix, MatrixError, loads


@dataclass(frozen=True)
class Base:
    commit: str
    matrix: Matrix | None = None  # None if it is `unreadable`, or if this branch brings attn-qa in.
    unreadable: str | None = None


def find_base(matrix: Matrix, revision: str | None, workflow: Path) -> Base | None:
    if revision is None:
        return None
    commit = repository.merge_base(matrix, revision)
    if (text := repository.file_at(matrix, commit, matrix.path)) is not None:
        try:
            return Base(commit, loads(text, matrix.path))
        except MatrixError as error:
            return Base(commit, unreadable=str(error))
    noxfile = repository.file_at(matrix, commit, matrix.root / "noxfile.py") or b""
    if b"attn_qa" in noxfile or repository.file_at(matrix, commit, workflow) is not None:
        cause = f"the base uses attn-qa but has no {matrix.path.name}; was the matrix renamed?"
        return Base(commit, unreadable=cause)
    return Base(commit)
