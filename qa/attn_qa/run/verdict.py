"""Decide from the evidence whether a suite passed. Each function gives the reasons that it did not."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from attn_qa.matrix import Direction, Kernel, Matrix, Suite
from attn_qa.model.skips import is_allowed
from attn_qa.run.evidence import Call, Evidence
from attn_qa.run.hardware import Placement

_NO_TESTS_COLLECTED = 5


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


@dataclass(frozen=True)
class Judge:
    matrix: Matrix
    suite: Suite
    placement: Placement
    # Arguments after `--` chose the tests. The gate refuses such a run, so it need not be complete.
    narrowed: bool

    def reasons(self, runs: Sequence[Evidence]) -> Iterator[str]:
        for run in runs:
            for reason in (*self._ending(run), *self._outcomes(run)):
                yield f"{run.label}: {reason}" if run.label else reason
        passed, needed = sum(len(run.passed) for run in runs), 1 if self.narrowed else self.suite.min_passed
        if passed < needed:
            yield f"{passed} passed, but min_passed is {needed}"
        for environment in dict.fromkeys(run.environment for run in runs):
            for reason in self._witness([run for run in runs if run.environment == environment]):
                yield f"{environment}: {reason}" if len(self.suite.environment) > 1 else reason

    def _ending(self, run: Evidence) -> Iterator[str]:
        process = run.process
        during = f" in {_some(run.running)}" if run.running else ""
        if process.timed_out:
            yield f"timed out{during}: the suite's timeout is {self.suite.timeout} s"
        elif run.exit_reason is not None:
            yield f"pytest.exit ended the run{during}: {run.exit_reason}"
        elif not run.finished:
            # With no test to blame, only pytest's own words can name the cause: a bad option, say.
            errors = [] if run.started else re.findall(r"^.*(?:error|ERROR|Error):.*", process.tail, re.M)
            yield ": ".join([f"pytest {process.ending}{during}, before it had finished", *errors[-1:]])
        elif process.returncode == _NO_TESTS_COLLECTED:
            if not self.narrowed:
                yield "no test was collected and selected"
        elif process.returncode and not run.failures:
            yield f"pytest {process.ending}"
        elif not self.narrowed and not run.collected and not run.failures:
            yield "no test was collected and selected"

    def _outcomes(self, run: Evidence) -> Iterator[str]:
        if errors := run.failures.keys() - run.collected:
            yield f"collection failed for {_some(errors)}"
        if failed := run.failures.keys() & run.collected:
            yield f"{len(failed)} failed: {_some(failed)}"
        if missing := run.without_outcome:
            yield f"{len(missing)} collected but without an outcome: {_some(missing)}"
        left_out = run.skipped | run.xfailed | ({} if self.narrowed else run.deselected)
        by_reason: dict[str, list[str]] = {}
        for test, reason in left_out.items():
            by_reason.setdefault(reason, []).append(test)
        for reason, tests in by_reason.items():
            if not is_allowed(reason, self.suite.allowed_skips):
                yield f"{len(tests)} left out for a reason not in allowed_skips, {reason!r}: {_some(tests)}"

    def _witness(self, runs: Sequence[Evidence]) -> Iterator[str]:
        calls = {call for run in runs for call in run.calls}
        if self.suite.launches_nothing and calls:
            yield f"the matrix says launches_nothing, but {_some({call.kernel for call in calls})} ran"
        if elsewhere := {str(call.device) for call in calls if not self._on_named_hardware(call)}:
            architecture = self.placement.architecture
            yield f"kernels ran on {_some(elsewhere)}, but {architecture.name} is {architecture.capability}"
        generation = self.matrix.generation(self.suite)
        for kernel in self.matrix.witnessed_kernels(self.suite):
            own = [call for call in calls if call.kernel == kernel]
            if self.narrowed and (own or kernel != generation):
                continue
            if not own:
                yield _never_ran(kernel, runs, calls)
            elif missing := self._missing_directions(own):
                yield f"{kernel.upper()} was not witnessed {missing}"
            elif kernel == generation:
                yield from self._ranks(kernel, own, {world for run in runs for world in run.worlds})

    def _on_named_hardware(self, call: Call) -> bool:
        architecture = self.placement.architecture
        if call.device is None or not architecture.needs_gpu:
            return True
        return call.device != "cpu" and architecture.accepts(call.device)

    def _missing_directions(self, calls: Iterable[Call]) -> str:
        seen: set[Direction] = {call.direction for call in calls}
        return " or ".join(direction for direction in self.suite.directions if direction not in seen)

    def _ranks(self, kernel: Kernel, calls: Sequence[Call], worlds: set[int]) -> Iterator[str]:
        if self.suite.context_parallel and max(worlds, default=1) < 2:
            yield f"the matrix says context_parallel, but {kernel.upper()} never ran in two or more ranks"
        for world in sorted(worlds):
            for rank in range(world):
                own = [call for call in calls if (call.rank, call.world) == (rank, world)]
                if missing := self._missing_directions(own):
                    yield f"{kernel.upper()} was not witnessed {missing} in rank {rank} of {world}"

    def shared_gpus(self, runs: Sequence[Evidence]) -> str | None:
        """How ranks shared a GPU, if they did. It is seen from outside, not taken from their settings."""
        gpus = len(self.placement.devices)
        seats = {(call.world, call.gpu, call.rank) for run in runs for call in run.calls if call.gpu}
        ranks_on_gpu = Counter((world, gpu) for world, gpu, _ in seats if world)
        sharing = {world for (world, _), ranks in ranks_on_gpu.items() if ranks > 1}
        sharing |= {world for run in runs for world in run.worlds if world > gpus}
        if gpus and sharing:
            return f"ranks shared a GPU: {' and '.join(map(str, sorted(sharing)))} ranks, {gpus} GPU(s)"
        return None


def _never_ran(kernel: Kernel, runs: Sequence[Evidence], calls: set[Call]) -> str:
    reason = f"no {kernel.upper()} test ran: {kernel.upper()} was not witnessed in any call on real tensors"
    if others := {call.kernel.upper() for call in calls}:
        reason += f"; only {_some(others)} ran"
    if stand_ins := {run.stand_ins[kernel] for run in runs if kernel in run.stand_ins}:
        reason += f"; {_some(stand_ins)}, which is not the installed distribution's"
    return reason
