"""The gate's verdict as a job summary, and as annotations."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from attn_qa import files
from attn_qa.ci.github import annotations
from attn_qa.gate.judge import Verdict
from attn_qa.gate.report import SHOWN_FAILURES
from attn_qa.report.generated import markdown_kind
from attn_qa.report.page import Block, markdown
from attn_qa.report.text import clip

# GitHub drops a summary of more than 1 MiB whole.
_SUMMARY_BYTES = 1_000_000


def summary_file() -> str | None:
    return os.environ.get("GITHUB_STEP_SUMMARY") or None


def add_to(path: Path, page: Iterable[Block]) -> None:
    """GitHub's own file has no telling name, and the same step may have written to it."""
    kind = files.OWN if path == Path(summary_file() or "") else markdown_kind(path)
    earlier = files.read(path, kind) if files.is_kind(path, kind) else b""
    files.write(path, earlier + job_summary(page).encode(), kind)


def job_summary(page: Iterable[Block]) -> str:
    parts, size = [], 0
    for block in page:
        text = markdown([block])
        size += len(text.encode()) + 1
        if size > _SUMMARY_BYTES:
            parts.append("The rest is in the job's log.\n")
            break
        parts.append(text)
    return "\n".join(parts)


def error_annotations(verdict: Verdict, folder: PurePosixPath, matrix_name: str) -> Iterator[str]:
    """Failing lines come first, since GitHub shows only ten errors of a step."""
    for outcome in verdict.outcomes:
        for failure in outcome.result.failures[:SHOWN_FAILURES] if outcome.result else ():
            file = str(folder / failure.file) if failure.file else None
            title = f"{outcome.job.title}: {failure.test}"
            yield annotations.error(title, clip(failure.message), file, failure.line)
    for outcome in verdict.outcomes:
        if outcome.problems:
            yield annotations.error(outcome.job.title, clip("\n".join(outcome.problems)))
    for problem in verdict.problems:
        yield annotations.error("gate", clip(problem))
    if verdict.unapproved_losses:
        title = f"Coverage lost: needs the label {verdict.coverage.label}"
        yield annotations.error(title, clip("\n".join(verdict.coverage.losses)), str(folder / matrix_name))
