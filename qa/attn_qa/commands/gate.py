"""attn-qa gate: judge a folder of results against the plan."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from attn_qa import envs, repository
from attn_qa.ci.github import annotations, job_summary, summary, workflow
from attn_qa.ci.github.event import read_event
from attn_qa.errors import QaError
from attn_qa.gate import coverage, report
from attn_qa.gate.base import find_base
from attn_qa.gate.due import due_suites
from attn_qa.gate.judge import judge
from attn_qa.gate.stale_locks import bad_stacks, stale_locks
from attn_qa.matrix import Trigger, load
from attn_qa.model.job import jobs
from attn_qa.process import unguarded
from attn_qa.report import page
from attn_qa.results import read_folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="results, at any depth")
    parser.add_argument(
        "--event", choices=get_args(Trigger), help="the tier; default: GitHub's event, or pull_request"
    )
    parser.add_argument(
        "--label", action="append", default=[], help="a label of the pull request; repeatable"
    )
    parser.add_argument("--base", metavar="REVISION", help="judge what has changed since this revision")
    parser.add_argument("--commit", metavar="REVISION", help="the commit that was tested; default: HEAD")
    parser.add_argument(
        "--summary",
        type=Path,
        default=job_summary.summary_file(),
        metavar="FILE",
        help="append the view as Markdown; default: GitHub's job summary",
    )


def run(args: argparse.Namespace) -> int:
    if "" in (args.base, args.commit):  # An unset variable in a script must not switch a check off.
        raise QaError("--base or --commit is empty; expected a revision")
    matrix = load(args.matrix)
    event = read_event(matrix, trigger=args.event, labels=args.label, base=args.base, commit=args.commit)
    root, folder = repository.locate(matrix)
    base = find_base(matrix, event.base, workflow.workflow_path(root, folder))
    due = due_suites(matrix, event, base)
    needed = [job for job in jobs(matrix) if job.covered and job.suite.name in due]
    used = {(name, job.variant) for job in needed for name in job.suite.environment}
    locks = {(name, variant): envs.lock_hash(matrix.for_variant(variant), name) for name, variant in used}
    environments = {name for suite in due for name in matrix.suites[suite].environment}
    lost = coverage.since(matrix, base)
    verdict = judge(matrix, event, due, read_folder(args.folder), locks, lost, stale_locks(matrix))
    blocks = list(report.page(matrix, verdict, bad_stacks(matrix, environments)))
    with annotations.commands_stopped():
        page.show(blocks)
    if annotations.in_actions():
        lines = summary.error_annotations(verdict, folder, matrix.path.name)
        print(*lines, sep="\n", file=unguarded(sys.stdout))
    if args.summary:
        job_summary.add_to(args.summary, blocks)
    return 0 if verdict.passed else 1
