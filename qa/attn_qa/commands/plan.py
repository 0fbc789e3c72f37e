"""attn-qa plan: list the CI jobs."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import get_args

from attn_qa import files, repository
from attn_qa.ci.github import annotations, pools, workflow
from attn_qa.ci.github.event import read_event
from attn_qa.errors import QaError
from attn_qa.gate.base import find_base
from attn_qa.gate.due import Due, due_suites
from attn_qa.gate.event import Event
from attn_qa.matrix import Matrix, Trigger, load
from attn_qa.model.job import Job, jobs
from attn_qa.process import unguarded
from attn_qa.report import page, phrases, plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--event", choices=get_args(Trigger), help="only the jobs of this tier")
    parser.add_argument(
        "--base", metavar="REVISION", help="only the jobs that the changes since this revision need"
    )
    parser.add_argument(
        "--github", action="store_true", help="in the workflow: plan for GitHub's event, and start those jobs"
    )


def run(args: argparse.Namespace) -> int:
    if args.base == "":  # An unset variable in a script must not shrink the plan.
        raise QaError("--base is empty; expected a revision")
    matrix = load(args.matrix)
    due = _due(matrix, args) if args.event or args.base or args.github else None
    planned = [job for job in jobs(matrix) if due is None or job.suite.name in due]
    if args.github:
        _hand_to_github(pools.outputs(matrix, due or ()))
    if args.json:
        # Jobs are started from it, and it holds nothing but what the matrix does.
        print(json.dumps(plan.as_json(matrix, planned), indent=2), file=unguarded(sys.stdout))
    elif planned:
        reasons = due if args.base or args.github else None
        with annotations.commands_stopped():  # A reason may quote a file's name.
            page.show([_table(matrix, planned, reasons)])
    else:
        print("No suite is due.")
    return 0


def _due(matrix: Matrix, args: argparse.Namespace) -> Due:
    if args.github:
        event = read_event(matrix, trigger=args.event, labels=(), base=args.base, commit=None)
    else:
        commit = repository.commit(matrix, "HEAD") if args.base else ""
        event = Event(args.event or "pull_request", commit, base=args.base)
    base = find_base(matrix, event.base, workflow.workflow_path(*repository.locate(matrix)))
    return due_suites(matrix, event, base)


def _hand_to_github(outputs: str) -> None:
    if not (file := os.environ.get("GITHUB_OUTPUT")):
        raise QaError("GITHUB_OUTPUT is not set; --github is for a step of the generated workflow")
    earlier = files.read(Path(file), files.OWN) if Path(file).is_file() else b""
    files.write(Path(file), earlier + outputs.encode(), files.OWN)


def _table(matrix: Matrix, planned: list[Job], reasons: Due | None) -> page.Table:
    rows = [
        (
            plan.command(job),
            job.architecture.name,
            matrix.generation(job.suite),
            _runner(matrix, job),
            reasons[job.suite.name] if reasons else phrases.when(matrix, job.suite),
        )
        for job in planned
    ]
    return page.Table(("Command", "Architecture", "Generation", "Runner", "Due" if reasons else "Runs"), rows)


def _runner(matrix: Matrix, job: Job) -> str:
    if not job.covered:
        return ": ".join(filter(None, ["not covered", job.architecture.gpus_in_words]))
    return phrases.runner(job.architecture) if job.architecture.group or plan.runner(matrix, job) else ""
