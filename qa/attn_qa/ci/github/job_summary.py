"""Add a page to the job's summary."""

import os
from collections.abc import Iterable
from pathlib import Path

from attn_qa import files
from attn_qa.report.generated import markdown_kind
from attn_qa.report.page import Block, markdown

# GitHub drops a summary of more than 1 MiB whole.
_SUMMARY_BYTES = 1_000_000


def summary_file() -> str | None:
    return os.environ.get("GITHUB_STEP_SUMMARY") or None


def add_to(path: Path, page: Iterable[Block]) -> None:
    """GitHub's own file has no telling name, and the same step may have written to it."""
    kind = files.OWN if path == Path(summary_file() or "") else markdown_kind(path)
    earlier = files.read(path, kind) if files.is_kind(path, kind) else b""
    files.write(path, earlier + _within_the_limit(page).encode(), kind)


def _within_the_limit(page: Iterable[Block]) -> str:
    parts, size = [], 0
    for block in page:
        text = markdown([block])
        size += len(text.encode()) + 1
        if size > _SUMMARY_BYTES:
            parts.append("The rest is in the job's log.\n")
            break
        parts.append(text)
    return "\n".join(parts)
