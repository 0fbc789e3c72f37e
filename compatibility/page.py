"""The generated part of docs/reference/fa4-compatibility.md."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from attn.doctor.rules import fa4_rules
from compatibility.table import DSL_WITH_QUACK, FA4_RELEASES, Cell, Stack

PATH = Path(__file__).parents[1] / "docs/reference/fa4-compatibility.md"
_START, _END = "<!-- compatibility: start -->", "<!-- compatibility: end -->"


def updated(page: str, cells: Mapping[Stack, Cell]) -> str:
    before, _, rest = page.partition(_START)
    _, found, after = rest.partition(_END)
    if not found:
        raise SystemExit(f"error: {PATH.name} must hold the line {_START}, and later {_END}")
    return f"{before}{_START}\n{_render(cells)}\n{_END}{after}"


def _render(cells: Mapping[Stack, Cell]) -> str:
    errors = list(dict.fromkeys(_shorten(cell.error) for cell in cells.values() if cell.error))

    def outcome(stack: Stack) -> str:
        if (cell := cells.get(stack)) is None:
            return "not measured"
        if cell.error:
            return f"{cell.failed_at} fails ({errors.index(_shorten(cell.error)) + 1})"
        return "compiles, refused" if fa4_rules.problem(stack.versions) else "**compiles**"

    def ranges(versions: Mapping[str, str] | None) -> str:
        return " with ".join(f"`{name}{allowed}`" for name, allowed in (versions or {}).items())

    grid = ([*pair, *(outcome(Stack(fa4, *pair)) for fa4 in FA4_RELEASES)] for pair in DSL_WITH_QUACK)
    rules = ([ranges(r.bad), ranges(r.unless), f"`{r.needs}`", r.evidence] for r in fa4_rules.RULES)
    return "\n\n".join(
        [
            _table(["DSL", "quack", *(f"FA4 {release}" for release in FA4_RELEASES)], grid),
            "\n".join(f"{number}. `{error}`" for number, error in enumerate(errors, start=1)),
            f"Measured with {'; '.join(sorted({cell.measured_with for cell in cells.values()}))}.",
            "## What the guard refuses",
            _table(["Refused", "Except", "Needs", "Evidence"], rules),
        ]
    )


def _shorten(error: str) -> str:
    """Without what differs between releases that fail in one way."""
    return textwrap.shorten(re.sub(r" #\d+| for JIT function.*", "", error).replace("`", "'"), 160)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
