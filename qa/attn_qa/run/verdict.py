"""Decide whether a job passed: by how its processes ended, and by the rules that the gate applies too."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attn_qa.matrix import Matrix, Suite
from attn_qa.model import passing
from attn_qa.model.result import Result
from attn_qa.model.wording import some
from attn_qa.run.evidence import Evidence
from attn_qa.run.hardware import Placement
from attn_qa.run.outcomes import Outcomes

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
            for reason in dict.fromkeys((*self._ending(run), *self._outcomes(run))):
                yield f"{run.label}: {reason}" if run.label else reason
        yield from passing.faults(self.matrix, self.suite, result)
        yield from map(str, [wrong for run in runs for wrong in run.calls.wrong][:_SHOWN_WRONG_ANSWERS])
        if self.narrowed:
            yield from passing.part_of_suite(self.matrix, self.suite, result)
        elif not result.shard:  # Shards meet these rules together.
            yield from passing.whole_suite(self.matrix, self.suite, [result])

    def _ending(self, run: Evidence) -> Iterator[str]:
        process = run.process
        yield from sorted(run.calls.lost)
        if process.timed_out:
            yield f"timed out{_during(run.tests)}: the suite's timeout is {self.suite.timeout} s"
            return
        if run.is_command and not process.ok:
            yield f"the command {process.ending}"
        for tests in run.sessions or ([] if run.is_command else [Outcomes()]):
            yield from self._pytest_ending(run, tests)

    def _pytest_ending(self, run: Evidence, tests: Outcomes) -> Iterator[str]:
        status, ending = run.process.returncode, run.process.ending
        if run.is_command:  # The process is the script's, which may have dropped pytest's status.
            status = tests.status or 0
            ending = f"exited with status {status}" if status else "ended"
        others_have_tests = bool(tests.shard and tests.shard[1])
        if tests.exit_reason is not None:
            yield f"pytest.exit ended the run{_during(tests)}: {tests.exit_reason}"
        elif tests.status is None:
            cause = [] if tests.started else _last_error(run.process.tail)
            yield ": ".join([f"pytest {ending}{_during(tests)}, before it had finished", *cause])
        elif status not in (0, _NO_TESTS_COLLECTED) and not tests.failures:
            yield ": ".join([f"pytest {ending}", *_last_error(run.process.tail)])
        elif run.is_command and not tests.testing:  # Such as `pytest --version`.
            return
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


def _during(tests: Outcomes) -> str:
    return f" in {some(tests.running)}" if tests.running else ""
