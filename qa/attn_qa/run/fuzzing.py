"""A suite's `fuzz`: a search in place of its tests. It counts as one command."""

import secrets
import time
from pathlib import Path

from attn_qa import files, process
from attn_qa.errors import QaError
from attn_qa.fuzz import known, report, script
from attn_qa.fuzz.search import Plan
from attn_qa.fuzz.session import Request, Session, default_workers
from attn_qa.fuzz.worker import Target
from attn_qa.matrix import Matrix, Step, Suite, choices
from attn_qa.report import page


def search(
    matrix: Matrix, suite: Suite, step: Step, target: Target, log: Path, echo: bool
) -> process.Finished:
    """The scripts go into a folder beside the log."""
    assert suite.fuzz is not None
    if step.args:
        raise QaError(f"{suite.name} takes no arguments; to repeat a search, run the command in its result")
    for name in suite.allowed_faults:
        if name not in known.faults():
            raise QaError(f"allowed_faults of {suite.name} has {name}; {choices(name, known.faults())}")
    scripts = log.with_suffix(".faults")
    for earlier in scripts.glob("*.py"):
        files.delete(earlier, script.SCRIPT)
    kernels, plan = matrix.searched_kernels(suite), Plan(secrets.randbelow(10**6), suite.fuzz)
    session = Session(
        Request(kernels, target, plan, default_workers(), allowed=suite.allowed_faults, scripts=scripts)
    )
    began = time.monotonic()
    with process.interruptible():
        session.run()
    found = session.report()
    blocks = [*report.blocks(found)]
    files.Log(log).add(page.markdown(blocks).encode(), last=True)
    if echo:
        page.show(blocks)
    options = "-e", matrix.environments[suite.environment[0]].label, "--device", target.device
    command = "attn-qa", "fuzz", *kernels, *options, "--seconds", str(suite.fuzz), "--seed", str(plan.seed)
    problems = "\n".join(problem for each in found.searches for problem in each.problems)
    return process.Finished(command, int(not found.passed), problems, time.monotonic() - began, False)
