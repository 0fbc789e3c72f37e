"""Write docs/reference/libraries.md from the kernel families, or check that it is up to date."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.witness.families import FAMILIES
from attn_qa.witness.families.family import Library

PAGE = Path(__file__).parents[1] / "docs/reference/libraries.md"
TITLE = "# Libraries"


def row(library: Library) -> str:
    seen = f"`{library.kernel}`" + ("" if library.backward else ", forward only")
    return f"| {library.title} | {seen} | {library.verified} | {library.tried} |"


def lines() -> Iterator[str]:
    yield from (TITLE, "")
    yield "What [the witness](../guides/witness.md) sees of each library,"
    yield "and what it can [verify](../guides/verify.md)."
    yield "A call with dropout is verified in part. All runs on a GPU were on Hopper."
    yield from ("This page is generated from `qa/attn_qa/witness/families`.", "")
    yield "| Library | Counted as | Verified | Has run against |"
    yield "| --- | --- | --- | --- |"
    for family in FAMILIES.values():
        if family.watched:
            yield from map(row, family.libraries)
    yield from (
        "",
        "The witness notices these too, but cannot follow their calls, so they count as unverified.",
    )
    yield from ("That has been tested with stand-ins at most.", "")
    for family in FAMILIES.values():
        if not family.watched:
            yield from (f"- {library.title}" for library in family.libraries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = "\n".join(lines()) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the page of libraries", files.holding(TITLE.encode())))
    elif PAGE.read_text(encoding="utf-8") != text:
        print("docs/reference/libraries.md is out of date: run `python tools/libraries_page.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
