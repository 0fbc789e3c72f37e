"""Decide from the evidence whether a job passed. Each function gives the reasons that it did not."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attn_qa.matrix import Matrix, Suite
from attn_qa.model import passing
from attn_qa.model.passing import some
from attn_qa.model.result import Result
from attn_qa.run.evidence import Evidence
from attn_qa.run.hardware import Placement
from attn_qa.run.report import tally

_NO_TESTS_COLLECTED = 5
_SHOWN_WRONG_ANSWERS = 5


@dataclass(frozen=True)
class Judge:
    matrix: Matrix
    suite: Suite
    placement: Placement
    # Arguments after `--` chose the tests. The gate refuses such a run, so it need not be complete.
    narrowed: bool

    def reasons(self, runs: Sequence[Evidence], result: Result) -> Iterator[str]:
        """`result` holds the figures of `runs`."""
        for run in runs:
            for reason in (*self._ending(run), *self._outcomes(run)):
                yield f"{run.label}: {reason}" if run.label else reason
        ran = {call for run in runs for call in run.calls.ran}
        yield from passing.faults(self.matrix, self.suite, result, also_ran={call.kernel for call in ran})
        yield from map(str, [wrong for run in runs for wrong in run.calls.wrong][:_SHOWN_WRONG_ANSWERS])
        if elsewhere := {str(call.device) for call in ran if not self.placement.is_named_device(call.device)}:
            architecture = self.placement.architecture
            yield f"kernels ran on {some(elsewhere)}, but {architecture.name} is {architecture.capability}"
        if self.narrowed:
            yield from self._narrowed(result)
        elif not result.shard:  # Shards meet the floors together.
            yield from passing.floors(self.matrix, self.suite, [result])
            yield from self._unwitnessed(runs, result)

    def _narrowed(self, result: Result) -> Iterator[str]:
        if not result.counts.passed:
            yield "0 passed, but min_passed is 1"
        for kernel in self.matrix.witnessed_kernels(self.suite):
            if kernel == result.generation and not result.tests_calling(kernel):
                yield passing.never_ran(kernel, [result])

    def _unwitnessed(self, runs: Sequence[Evidence], result: Result) -> Iterator[str]:
        for environment in dict.fromkeys(run.environment for run in runs):
            own = tally(self.matrix, self.suite, [run for run in runs if run.environment == environment])
            for reason in passing.unwitnessed(self.matrix, self.suite, [result.model_copy(update=own)]):
                yield f"{environment}: {reason}" if len(self.suite.environment) > 1 else reason

    def _ending(self, run: Evidence) -> Iterator[str]:
        process, tests = run.process, run.tests
        during = f" in {some(tests.running)}" if tests.running else ""
        others_have_tests = bool(tests.shard and tests.shard[1])
        if process.timed_out:
            yield f"timed out{during}: the suite's timeout is {self.suite.timeout} s"
        elif run.is_command:
            yield from [] if process.ok else [f"the command {process.ending}"]
        elif tests.exit_reason is not None:
            yield f"pytest.exit ended the run{during}: {tests.exit_reason}"
        elif not tests.finished:
            cause = [] if tests.started else _last_error(process.tail)
            yield ": ".join([f"pytest {process.ending}{during}, before it had finished", *cause])
        elif process.returncode not in (0, _NO_TESTS_COLLECTED) and not tests.failures:
            yield ": ".join([f"pytest {process.ending}", *_last_error(process.tail)])
        elif not (self.narrowed or tests.collected or tests.failures or others_have_tests):
            yield "no test was collected and selected"

    def _outcomes(self, run: Evidence) -> Iterator[str]:
        tests = run.tests
        if errors := tests.failures.keys() - tests.collected:
            yield f"collection failed for {some(errors)}"
        if failed := tests.failures.keys() & tests.collected:
            yield f"{len(failed)} failed: {some(failed)}"
        if missing := tests.without_outcome:
            yield f"{len(missing)} collected but without an outcome: {some(missing)}"
        chosen = tests.deselection_reasons if self.narrowed else set()
        counts = {reason: len(names) for reason, names in tests.left_out.items() if reason not in chosen}
        yield from passing.forbidden_skips(self.suite, counts, tests.left_out)

    def shared_gpus(self, runs: Sequence[Evidence]) -> str | None:
        """How ranks shared a GPU, if they did. It is seen from outside, not taken from their settings."""
        gpus = len(self.placement.devices)
        seats = {(call.world, call.gpu, call.rank) for run in runs for call in run.calls.ran if call.gpu}
        ranks_on_gpu = Counter((world, gpu) for world, gpu, _ in seats if world)
        sharing = {world for (world, _), ranks in ranks_on_gpu.items() if ranks > 1}
        sharing |= {world for run in runs for world in run.calls.worlds if world > gpus}
        if gpus and sharing:
            return f"ranks shared a GPU: {' and '.join(map(str, sorted(sharing)))} ranks, {gpus} GPU(s)"
        return None


def _last_error(output: str) -> list[str]:
    """With no test to blame, only the output can name the cause: a bad option, or a coverage floor."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", output)
    return re.findall(r"^(?:FAIL\b.*|.*(?:error|ERROR|Error):.*)", plain, re.MULTILINE)[-1:]
