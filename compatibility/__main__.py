"""Measure the table, write it and its page, and fail where the guard disagrees with it."""

import argparse
import sys

from attn_qa import files
from compatibility import page, table
from compatibility.check import disagreements
from compatibility.measure import measure

_TABLE = files.Kind("the compatibility table", files.json_with("cells"))
_PAGE = files.Kind("the compatibility page", files.holding(rb"<!-- compatibility: start -->"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s compatibility --", description=__doc__)
    parser.add_argument(
        "--missing", action="store_true", help="measure only the stacks that have no cell yet"
    )
    only_missing = parser.parse_args().missing
    try:
        cells = table.load() if table.PATH.exists() else {}
    except ValueError as error:
        parser.error(f"cannot read {table.PATH}: {error}")
    stacks = [stack for stack in table.STACKS if not (only_missing and stack in cells)]
    for number, cell in enumerate(measure(stacks), start=1):
        outcome = f"{cell.failed_at} fails: {cell.error}" if cell.failed_at else "compiles"
        print(f"[{number}/{len(stacks)}] {cell.stack}: {outcome}", flush=True)
        cells[cell.stack] = cell
        files.write(table.PATH, table.render(cells), _TABLE)
    cells = {stack: cells[stack] for stack in table.STACKS}
    files.write(table.PATH, table.render(cells), _TABLE)
    files.write(page.PATH, page.updated(page.PATH.read_text(encoding="utf-8"), cells), _PAGE)
    problems = list(disagreements(cells))
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
