"""A page of headings, text and tables that prints as Markdown or in a terminal.

Nothing on a page is markup: each printer escapes all of it, so names and messages stay text.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.padding
import rich.table
import rich.text

from attn_qa.process import spell_out, unguarded
from attn_qa.report.text import printable

# An underscore inside a word is no emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>&~$#]|(?<![^\W_])_|_(?![^\W_])")
_UNWRAPPED = 100_000


class Code(str):
    """Text from outside. Only a code span keeps GitHub from making links, mentions and emoji of it."""


class Good(str):
    pass


class Bad(str):
    pass


Line = str | tuple[str, ...]  # A tuple is parts side by side.
Cell = Line | list[Line]  # A list is lines under each other.


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: Line


@dataclass(frozen=True)
class Verbatim:
    text: str


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Heading | Paragraph | Verbatim | Table
Cleaner = Callable[[str], str]


def markdown(blocks: Iterable[Block], *, masked: bool = True) -> str:
    """A page that is committed is not `masked`: it must not depend on who writes it."""
    clean = printable if masked else spell_out
    return "\n\n".join(_markdown_block(block, clean) for block in blocks) + "\n"


def _markdown_block(block: Block, clean: Cleaner) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_markdown_line(text, clean)}"
        case Paragraph(line):
            return _markdown_line(line, clean)
        case Verbatim(text):
            fence = _fence(text, shortest=3)
            return f"{fence}text\n{clean(text)}\n{fence}"
        case Table(columns, rows):
            return "\n".join(_markdown_row(row, clean) for row in [columns, ["---"] * len(columns), *rows])


def _markdown_row(cells: Sequence[Cell], clean: Cleaner) -> str:
    texts = ("<br>".join(_markdown_line(line, clean) for line in _lines(cell)) for cell in cells)
    return "| " + " | ".join(text.replace("|", r"\|") for text in texts) + " |"


def _markdown_line(line: Line, clean: Cleaner) -> str:
    return "".join(_markdown_part(part, clean) for part in _parts(line))


def _markdown_part(part: str, clean: Cleaner) -> str:
    text = clean(part).replace("\n", " ")
    if isinstance(part, Code) and text.strip():
        fence, pad = _fence(text, shortest=1), " " if "`" in text else ""
        return f"{fence}{pad}{text}{pad}{fence}"
    escaped = _MARKUP.sub(r"\\\g<0>", text)
    return f"**{escaped}**" if isinstance(part, Bad) else escaped


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def show(blocks: Iterable[Block]) -> None:
    """Print to stdout. Only a terminal gets wrapped lines: a log is searched."""
    console = rich.console.Console(
        file=unguarded(sys.stdout), width=None if sys.stdout.isatty() else _UNWRAPPED
    )
    for block in blocks:
        match block:
            case Heading(text):
                console.print(rich.text.Text(f"\n{printable(text)}", style="bold"))
            case Paragraph(line):
                console.print(_rich_text(line))
            case Verbatim(text):
                console.print(rich.padding.Padding.indent(_rich_text(text), 4))
            case Table(columns, rows):
                headers = (rich.table.Column(_rich_text(name), overflow="fold") for name in columns)
                table = rich.table.Table(*headers, box=rich.box.SIMPLE_HEAD)
                for row in rows:
                    table.add_row(*map(_rich_text, row))
                console.print(table)


def _rich_text(cell: Cell) -> rich.text.Text:
    styles: dict[type, str] = {Good: "green", Bad: "bold red"}
    return rich.text.Text("\n").join(
        rich.text.Text.assemble(*((printable(part), styles.get(type(part), "")) for part in _parts(line)))
        for line in _lines(cell)
    )


def _lines(cell: Cell) -> list[Line]:
    return cell if isinstance(cell, list) else [cell]


def _parts(line: Line) -> tuple[str, ...]:
    return line if isinstance(line, tuple) else (line,)
