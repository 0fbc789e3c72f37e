"""The gate's verdict as annotations."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from attn_qa.ci.github import annotations
from attn_qa.gate.judge import Verdict
from attn_qa.gate.report import SHOWN_FAILURES
from attn_qa.report.text import clip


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
