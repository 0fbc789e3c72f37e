"""Say what was wrong."""

from __future__ import annotations

import math

from .bound import norm
from .judge import Row

_LISTED = 4
_TITLES = {"k": "the key cache", "v": "the value cache"}


def describe(rows: list[Row]) -> list[str]:
    """A line for each answer that has wrong rows, from all judged rows, the worst first."""
    lines = []
    for name in dict.fromkeys(row.name for row in rows if row.excess > 1):
        judged = [row for row in rows if row.name == name]
        wrong = [row for row in judged if row.excess > 1]
        worst = wrong[0]
        if math.isinf(worst.error):
            fault = "NaN or infinity from finite input" if name != "lse" else "NaN, or a wrong infinity"
        else:
            fault = f"error {worst.error:.3g} in a row of norm {float(norm(worst.exact)):.3g}"
        places = ", ".join(f"({row.sequence}, {row.position}, {row.head})" for row in wrong[:_LISTED])
        lines.append(
            f"{_TITLES.get(name, name)}: {fault}, against a bound of {worst.bound:.3g}; "
            f"{len(wrong)} of {len(judged)} sampled rows are wrong, "
            f"at (sequence, row, head) {places}{', ...' if len(wrong) > _LISTED else ''}"
        )
    return lines
