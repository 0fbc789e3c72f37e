"""Which rehearsals matrix.yaml calls for, and a fresh process for each."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from attn_qa.matrix import load
from rehearsal.gpus import GPUS
from rehearsal.outcome import Outcome

MATRIX = load(Path(__file__).parents[2] / "matrix.yaml")
# These take seconds to import, so every rehearsal is forked from one process that has them.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.testing._internal.optests", "torch.testing._internal.distributed.fake_pg"),
        *("flash_attn.cute.interface", "cudnn", "triton", "pytest", "xdist.plugin", "hypothesis.strategies"),
    ]
)


class Job(NamedTuple):
    suite: str
    sm: int
    cut_down: bool = False

    def __str__(self):
        return f"{self.suite}-sm{self.sm}" + "-cut-down" * self.cut_down


def jobs(suite):
    if suite.tests == ("tests/attention/backends/large",):  # Their tensors do not fit a CI machine's memory.
        return []
    if suite.fuzz:  # A search reads every answer.
        return []
    if "decoding" in suite.witness:  # l0_decoding_interpreted runs the kernel itself.
        return []
    if suite.tests in (("tests/qa/witness/flex",), ("tests/qa/witness/gpu",)):  # They do not call attn.
        return []
    architectures = [MATRIX.architectures[name] for name in suite.architectures]
    admitted = [
        sm
        for sm, gpu in GPUS.items()
        if any(each.needs_gpu and each.accepts(gpu.capability) for each in architectures)
    ]
    found = [Job(suite.name, sm) for sm in admitted]
    if MATRIX.generation(suite) in ("fa2", "fa3"):
        # These set the floors. The oldest GPU serves the fewest cases, and on SM90 cuDNN is chosen first.
        found += [Job(suite.name, sm, cut_down=True) for sm in admitted if sm in (admitted[0], 90)]
    return found


@functools.cache
def rehearse(job, *tests):
    """`tests`, if given, are run in place of the suite's own."""
    suite, outcome = MATRIX.suites[job.suite], Outcome()
    steps = [(MATRIX.environments[name], step) for name in suite.environment for step in suite.steps_in(name)]
    for number, (environment, step) in enumerate(steps, 1):
        if step.command:
            outcome.skipped[" ".join(step.command)] = "a command cannot be rehearsed"
            continue
        with ProcessPoolExecutor(1, _PROCESSES) as process:
            played = process.submit(
                _play,
                *(GPUS[job.sm], environment.generation, job.cut_down, MATRIX.root),
                *(environment.variables | step.variables, [*(tests or step.tests), *step.args]),
            )
            outcome.add(played.result(), f" in step {number}" * (len(steps) > 1))
    return outcome


def _play(*arguments):
    from rehearsal.play import play  # Only the forked process needs torch.

    return play(*arguments)
