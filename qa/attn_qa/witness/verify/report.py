"""Say what was wrong."""

from __future__ import annotations

import math

from .bound import norm
from .judge import Judgement, Row

NAN_FROM_FINITE_INPUT = "NaN or infinity from finite input"
_LISTED = 4
_TITLES = {"k": "the key cache", "v": "the value cache", "weights": "the LSE that backward was given"}


def describe(judgement: Judgement) -> list[str]:
    """A line for each answer that has wrong rows, the worst first."""
    lines = []
    for name in dict.fromkeys(row.name for row in judgement.rows):
        rows = [row for row in judgement.rows if row.name == name]
        places = [f"({row.sequence}, {row.position}, {row.head})" for row in rows]
        lines.append(
            f"{_TITLES.get(name, name)}: {_fault(rows[0])}, against a bound of {rows[0].bound:.3g}; "
            f"{judgement.wrong[name]} of {judgement.judged[name]} sampled rows are wrong, "
            f"at (sequence, row, head) {_some(places)}"
        )
    if judgement.biased:
        lines.append(
            "out: under dropout a head's output averages to the plain one, but that of (sequence, head) "
            f"{_some(judgement.biased)} as large"
        )
    return lines


def _fault(row: Row) -> str:
    if row.name == "weights":
        return f"it is {row.error:.3g} too low, so that a row's weights add up to more than 1"
    if math.isinf(row.error):
        return NAN_FROM_FINITE_INPUT if row.name != "lse" else "NaN, or a wrong infinity"
    return f"error {row.error:.3g} in a row of norm {float(norm(row.exact)):.3g}"


def _some(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED))
