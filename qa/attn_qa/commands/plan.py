"""attn-qa plan: list the CI jobs."""

import argparse
import json
import sys
from typing import get_args

from attn_qa.matrix import Trigger, load
from attn_qa.model.job import jobs
from attn_qa.process import unguarded
from attn_qa.report import page, phrases, plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--event", choices=get_args(Trigger), help="only the jobs of this tier")


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    planned = [job for job in jobs(matrix) if args.event is None or job.due(args.event)]
    if args.json:
        # Jobs are started from it, and it holds nothing but what the matrix does.
        print(json.dumps(plan.as_json(matrix, planned), indent=2), file=unguarded(sys.stdout))
        return 0
    rows = [
        (
            plan.command(job),
            job.architecture.name,
            matrix.generation(job.suite),
            ", ".join(plan.runner(matrix, job)) if job.covered else "not covered",
            phrases.tiers(job.when),
        )
        for job in planned
    ]
    page.show([page.Table(("Command", "Architecture", "Generation", "Runner", "Runs"), rows)])
    return 0
