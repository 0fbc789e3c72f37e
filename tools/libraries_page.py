"""Write docs/libraries.md from the kernel families, or check that it is up to date."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.witness.families import FAMILIES
from attn_qa.witness.families.family import Library

PAGE = Path(__file__).parents[1] / "docs/libraries.md"
TITLE = "# Libraries"


def row(library: Library, *, watched: bool) -> str:
    if watched:
        seen = f"`{library.kernel}`, " + ("forward and backward" if library.backward else "forward")
        cells = [library.title, seen, library.verified, library.tried]
    else:
        cells = [library.title, "Only that it ran", "Nothing. Its use counts as unverified.", library.tried]
    return f"| {' | '.join(cells)} |"


def lines() -> Iterator[str]:
    yield from (TITLE, "")
    yield "What [the witness](witness.md) sees of each library, and what it can [verify](verify.md)."
    yield "A call with dropout is verified in part. All runs on a GPU were on Hopper."
    yield "`python tools/libraries_page.py` makes this page from the files in `qa/attn_qa/witness/families`,"
    yield from ("which list each library's entry points.", "")
    yield "| Library | Seen | Verified | Has run against |"
    yield "| --- | --- | --- | --- |"
    for family in FAMILIES.values():
        yield from (row(library, watched=family.watched) for library in family.libraries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = "\n".join(lines()) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the page of libraries", files.holding(TITLE.encode())))
    elif PAGE.read_text(encoding="utf-8") != text:
        print("docs/libraries.md is out of date: run `python tools/libraries_page.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
