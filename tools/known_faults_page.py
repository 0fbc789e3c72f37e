"""Write docs/reference/known-faults.md from qa/attn_qa/fuzz/known.yaml, or check that it is up to date."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.fuzz import known

PAGE = Path(__file__).parents[1] / "docs/reference/known-faults.md"
TITLE = "# Known faults"
INTRODUCTION = """\
Calls that a kernel accepts and gets wrong. This tries a [small case](../guides/fuzz.md#cases) of each on your
own stack, and writes a script for those that it has:

```console
$ attn-qa fuzz --known --save-faults faults
```

Each was seen on the stack that it names. Not all of the workarounds have been run.
This page is generated from [`known.yaml`](../../qa/attn_qa/fuzz/known.yaml), which also holds each case."""


def section(fault: known.Known) -> Iterator[str]:
    kernels = [f"`{each}`" for each in fault.kernels] + [f"`{each}` on a CPU" for each in fault.on_a_cpu]
    yield from ("", f"## `{fault.name}`", "", f"{', '.join(kernels)}: {fault.what}", "")
    yield from (f"**Workaround:** {fault.way_around}", "")
    yield f"**Seen:** {'; '.join(fault.seen)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    sections = (line for fault in known.faults().values() for line in section(fault))
    text = "\n".join([TITLE, "", INTRODUCTION, *sections]) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the page of known faults", files.holding(TITLE.encode())))
    elif PAGE.read_text(encoding="utf-8") != text:
        print(f"{PAGE.name} is out of date: run `python tools/known_faults_page.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
