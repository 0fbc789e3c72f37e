"""One matrix of attention suites, as nox targets, locked environments and a pull request gate."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attn_qa.matrix import Matrix

__all__ = ["register"]


def register(matrix: str | Path = "matrix.yaml") -> "Matrix":
    """Add a nox target for each suite of `matrix`, and `here` and `table`. Call it from noxfile.py."""
    # Imported late, so that the commands do not pay for nox.
    from attn_qa.sessions import register_sessions

    return register_sessions(Path(matrix))
