"""Write docs/known-faults.md from qa/attn_qa/fuzz/known.yaml, or check that it is up to date."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.fuzz import known

PAGE = Path(__file__).parents[1] / "docs/known-faults.md"
TITLE = "# Known faults"
INTRODUCTION = """\
Calls that a kernel accepts and gets wrong. This tries each [small case](fuzz.md#cases) on your own stack, and
writes a script for those that it has:

```console
$ attn-qa fuzz --known --save-faults faults
```

Each was seen on the stack that it names. Not all of the ways around have been run.
`python tools/known_faults_page.py` makes this page from `qa/attn_qa/fuzz/known.yaml`."""


def section(fault: known.Known) -> Iterator[str]:
    yield from ("", f"## `{fault.name}`", "", fault.what, "")
    kernels = [f"`{each}`" for each in fault.kernels] + [f"`{each}` on a CPU" for each in fault.on_a_cpu]
    yield f"- **Kernels:** {', '.join(kernels)}"
    yield f"- **Way around:** {fault.way_around}"
    yield f"- **Seen with:** {'; '.join(fault.seen)}"
    earlier = f", after the same with `{json.dumps(fault.earlier)}`" if fault.earlier else ""
    yield f"- **Case:** `{json.dumps(fault.case)}`{earlier}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    sections = (line for fault in known.faults().values() for line in section(fault))
    text = "\n".join([TITLE, "", INTRODUCTION, *sections]) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the page of known faults", files.holding(TITLE.encode())))
    elif PAGE.read_text(encoding="utf-8") != text:
        print("docs/known-faults.md is out of date: run `python tools/known_faults_page.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
