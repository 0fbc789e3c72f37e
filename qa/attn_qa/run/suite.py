"""Run one job of a suite, from the hardware check to its result file."""

import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attn_qa import envs, process
from attn_qa.errors import Interrupted, QaError
from attn_qa.matrix import Architecture, Matrix, Suite, choices
from attn_qa.model.job import JobKey
from attn_qa.model.result import (
    Concession,
    EnvironmentReport,
    Gpu,
    Result,
    Status,
)
from attn_qa.model.wording import some
from attn_qa.report.text import printable
from attn_qa.results import results_folder, write_result
from attn_qa.run import driver, durations, hardware, launch, ownership, report, slots, witnessing
from attn_qa.run.arguments import split_arguments
from attn_qa.run.commit import Checkout
from attn_qa.run.evidence import Evidence
from attn_qa.run.verdict import Judge

Prepare = Callable[..., AbstractContextManager[envs.Venv]]

_REPEATED_VARIABLES = ("ATTN_QA_ARCHITECTURE", "ATTN_QA_TORCH", "ATTN_QA_WHEELHOUSE")


def run_suite(
    matrix: Matrix,
    suite: Suite,
    *,
    extra_args: Sequence[str] = (),
    results: Path | None = None,
    prepare: Prepare = envs.prepare,
    echo: bool = True,
    ci_commit: str | None = None,
    shard: str | None = None,
) -> Result:
    """Whatever happens, the result file on disk afterwards is this run's, or there is none.

    It runs the variant that `matrix` is set to. With no `shard`, it runs all the tests.
    """
    architectures = wanted_architectures(matrix, suite)
    machine = hardware.detect_for(architectures)
    placement = hardware.place(suite, architectures, machine)
    folder = results or results_folder(matrix)
    variant = next(filter(None, (matrix.environments[name].variant for name in suite.environment)), None)
    # With no placement the run stands for every architecture that it tried.
    tried = [placement.architecture] if placement else architectures
    keys = [JobKey(suite.name, architecture.name, variant, shard) for architecture in tried]
    for key in keys[1:]:
        slots.discard(folder, key)
    place = placement or hardware.Placement(architectures[0])
    with slots.claim(folder, keys[0]) as path:
        run = _Run(matrix, suite, keys[0], place, extra_args, path, echo, Checkout(matrix, ci_commit))
        if placement is None:
            return run.finish(
                "not run",
                f"found: {machine}",
                f"needs: {hardware.needs(suite, architectures)}",
                f"suites that would run here: {', '.join(hardware.runnable(matrix, machine)) or 'none'}",
            )
        if needed := driver.too_old(matrix, suite, placement.machine.driver):
            return run.finish("not run", f"found: {machine}", f"needs: {needed}")
        if crowded := hardware.cannot_share(suite, placement, extra_args):
            return run.finish("not run", f"found: {machine}", crowded)
        return _test(run, prepare)


def _test(run: "_Run", prepare: Prepare) -> Result:
    suite = run.suite
    if outside := run.arguments.outside(suite.owned_tests):
        note = f"not among the tests of {suite.name} ({', '.join(suite.owned_tests)}): {', '.join(outside)}"
        if not run.arguments.chosen_from(suite.owned_tests):
            return run.finish("failed", note, "if that is an option's value, write --option=VALUE")
        process.say(f"Left out, as {note}")
    try:
        with process.interruptible():
            for environment in suite.environment:
                run.test_in(environment, prepare)
    except Interrupted as interruption:
        run.finish("failed", str(interruption))
        raise
    except (QaError, OSError) as error:
        return run.finish("broken", str(error))
    return run.finish(None)


def wanted_architectures(matrix: Matrix, suite: Suite) -> list[Architecture]:
    if not (name := os.environ.get("ATTN_QA_ARCHITECTURE")):
        return hardware.architectures_of(matrix, suite)
    if name not in suite.architectures:
        raise QaError(
            f"ATTN_QA_ARCHITECTURE is {name}; for {suite.name}, {choices(name, suite.architectures)}"
        )
    return [matrix.architectures[name]]


class _Run:
    def __init__(
        self,
        matrix: Matrix,
        suite: Suite,
        key: JobKey,
        placement: hardware.Placement,
        extra_args: Sequence[str],
        path: Path,
        echo: bool,
        checkout: Checkout,
    ) -> None:
        self.matrix, self.suite, self.placement = matrix, suite, placement
        self.extra_args, self.echo = extra_args, echo
        self.key, self.path = key, path
        self.started = datetime.now(UTC)
        self.arguments = split_arguments(extra_args, suite, matrix.root)
        self.checkout = checkout
        self.concessions: list[Concession] = []
        if extra_args:
            self.concessions.append(Concession(kind="extra_args", detail=printable(shlex.join(extra_args))))
        self.environments: list[EnvironmentReport] = []
        self.evidence: list[Evidence] = []
        self.timings = {"environment": 0.0, "tests": 0.0}

    @property
    def judge(self) -> Judge:
        """Arguments that leave no test out, such as -v, do not lower the bar."""
        left_out = self.arguments.tests or any(run.tests.deselected for run in self.evidence)
        return Judge(self.matrix, self.suite, self.placement, narrowed=bool(self.extra_args and left_out))

    def test_in(self, environment: str, prepare: Prepare) -> None:
        steps = self.arguments.narrow(self.suite.steps_in(environment))
        if not steps or self._out_of_time():
            return
        capability = self.placement.capability
        started = time.monotonic()
        numbers = tuple(map(int, capability.split("."))) if capability else None
        with prepare(self.matrix, environment, capability=numbers) as venv:
            self._note(environment, venv)
            record = self.matrix.environments[environment]
            if "pytest" not in venv.versions and not all(step.command for step in steps):
                source = venv.python if record.existing else record.uv_lock or f"envs/{environment}.in"
                raise QaError(f"Environment {environment} has no pytest. Add it to {source}.")
            if not record.existing:
                witnessing.install_in_venv(venv.site_packages)
            self.checkout.tests_begin()
            self.timings["environment"] += time.monotonic() - started
            log = self.path.with_suffix(".log")
            launcher = launch.Launcher(
                self.matrix, self.suite, self.placement, environment, venv, log, self.echo, self._sharding()
            )
            for number, step in enumerate(steps, 1):
                if self._out_of_time():
                    break
                parts = [environment] if len(self.suite.environment) > 1 else []
                label = " ".join([*parts, f"step {number}"] if len(steps) > 1 else parts)
                if label and self.echo:
                    process.say(f"{self.suite.name}: {label}")
                seconds_left = self.suite.timeout - self.timings["tests"]
                self.evidence.append(launcher.run(step, number, label, seconds_left))
                self.timings["tests"] += self.evidence[-1].process.seconds
            own = [run for run in self.evidence if run.environment == environment]
            ownership.note_tests_left_out(self.matrix.root, steps, own)

    def _out_of_time(self) -> bool:
        """Only a run that timed out stops the rest, so that no step is dropped without failing the suite."""
        return any(run.process.timed_out for run in self.evidence)

    def _note(self, environment: str, venv: envs.Venv) -> None:
        self.environments.append(
            EnvironmentReport(
                name=environment,
                lock_hash=venv.lock_hash,
                python=venv.python_version,
                versions=dict(venv.versions),
                manifests=tuple(manifest.model_dump(mode="json") for manifest in venv.manifests),
            )
        )
        for kind, detail in venv.concessions.items():
            self.concessions.append(Concession.model_validate({"kind": kind, "detail": detail}))

    def _command(self) -> str:
        chosen = {name: os.environ.get(name, "") for name in _REPEATED_VARIABLES} | self.key.variables
        settings = [f"{name}={shlex.quote(value)}" for name, value in chosen.items() if value]
        arguments = ["--", *self.extra_args] if self.extra_args else []
        return printable(" ".join([*settings, shlex.join(["nox", "-s", self.suite.name, *arguments])]))

    def _sharding(self) -> dict[str, Any]:
        if not self.key.shard:
            return {}
        shard = [int(number) for number in self.key.shard.split("/")]
        return {"shard": shard, "durations": durations.recorded(self.matrix, self.suite)}

    def finish(self, status: Status | None, *reasons: str) -> Result:
        """With no `status`, the evidence decides."""
        self.concessions += self._concessions_of_the_tests()
        result = self._result(status or "passed", reasons)
        if status is None and (reasons := tuple(self.judge.reasons(self.evidence, result))):
            result = result.model_copy(update={"status": "failed", "reasons": reasons})
        if self.echo:  # First, so that the cause shows even when the disk is too full for the files.
            self._show(result)
        report.write_junit(self.path.with_suffix(".xml"), result, self.evidence)
        write_result(result, self.path)
        return result

    def _show(self, result: Result) -> None:
        for note in sorted({note for run in self.evidence for note in run.calls.unwatched}):
            process.say(note)
        print(report.describe(result, self.matrix.witnessed_kernels(self.suite), self.path), flush=True)

    def _concessions_of_the_tests(self) -> Iterator[Concession]:
        tests = [run.tests for run in self.evidence]
        yield from self.checkout.concessions(
            {file for each in tests for file in each.settings_files},
            {file for each in tests for file in each.module_files},
        )
        if sharing := self.judge.shared_gpus(self.evidence):
            yield Concession(kind="shared_gpu", detail=sharing)
        if flaky := {test for each in tests for test in each.flaky}:
            yield Concession(kind="flaky", detail=f"failed, then passed: {some(flaky)}")
        for path, other in slots.results_beside(self.path, self.key):
            if other.status == "failed" and other.finished > self.started:
                yield Concession(
                    kind="flaky", detail=f"another run of this job failed meanwhile: {path.name}"
                )

    def _result(self, status: Status, reasons: tuple[str, ...]) -> Result:
        finished = datetime.now(UTC)
        timings = self.timings | {"total": (finished - self.started).total_seconds()}
        return Result(
            suite=self.suite.name,
            architecture=self.placement.architecture.name,
            generation=self.matrix.generation(self.suite),
            variant=self.key.variant,
            shard=self.key.shard,
            status=status,
            reasons=reasons,
            commit=self.checkout.commit,
            matrix_hash=self.matrix.hash,
            started=self.started,
            finished=finished,
            command=self._command(),
            gpus=tuple(Gpu(name=gpu.name, capability=gpu.capability) for gpu in self.placement.devices),
            driver=self.placement.machine.driver,
            environments=tuple(self.environments),
            launches_nothing=self.suite.launches_nothing,
            concessions=tuple(dict.fromkeys(self.concessions)),
            timings={name: round(seconds, 3) for name, seconds in timings.items()},
            **report.tally(self.matrix, self.suite, self.evidence),
        )
