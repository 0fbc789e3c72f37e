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
These are calls that a kernel accepts and gets wrong, grouped by the stack on which we saw them.
Not all of the workarounds have been run. To try each fault on your own stack:

```sh
attn-qa fuzz --known --save-faults faults
```

This page is generated from [`known.yaml`](../../qa/attn_qa/fuzz/known.yaml)."""


def section(fault: known.Known) -> Iterator[str]:
    kernels = [f"`{each}`" for each in fault.kernels] + [f"`{each}` on a CPU" for each in fault.on_a_cpu]
    name_says_which = kernels == [f"`{fault.name.partition('-')[0]}`"]
    yield f"### `{fault.name}`"
    yield fault.what if name_says_which else f"{', '.join(kernels)}: {fault.what}"
    yield f"**Workaround:** {fault.way_around}"


def blocks() -> Iterator[str]:
    yield from (TITLE, INTRODUCTION)
    by_stack: dict[str, list[known.Known]] = {}
    for fault in known.faults().values():
        by_stack.setdefault("; ".join(fault.seen), []).append(fault)
    for stack, faults in by_stack.items():
        yield f"## {stack}"
        for fault in faults:
            yield from section(fault)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = "\n\n".join(blocks()) + "\n"
    if not parser.parse_args().check:
        files.write(PAGE, text, files.Kind("the page of known faults", files.holding(TITLE.encode())))
    elif PAGE.read_text(encoding="utf-8") != text:
        print(f"{PAGE.name} is out of date: run `python tools/known_faults_page.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
