"""Run one suite from the hardware check to its result file."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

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
from attn_qa.report.text import printable
from attn_qa.results import discard_result, result_path, results_folder, write_result
from attn_qa.run import hardware, launch, report
from attn_qa.run.arguments import split_arguments
from attn_qa.run.commit import commit_under_test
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
) -> Result:
    """Whatever happens, the result file on disk afterwards is this run's, or there is none."""
    architectures = _wanted_architectures(matrix, suite)
    machine = hardware.detect() if any(each.needs_gpu for each in architectures) else hardware.Machine()
    placement = hardware.place(suite, architectures, machine)
    folder = results or results_folder(matrix)
    # With no placement the run stands for every architecture that it tried.
    for architecture in [placement.architecture] if placement else architectures:
        discard_result(folder, JobKey(suite.name, architecture.name))
    run = _Run(
        matrix, suite, placement or hardware.Placement(architectures[0]), extra_args, folder, echo, ci_commit
    )
    if placement is None:
        return run.finish(
            "not run",
            f"found: {machine}",
            f"needs: {hardware.needs(suite, architectures)}",
            f"suites that would run here: {', '.join(hardware.runnable(matrix, machine)) or 'none'}",
        )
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
    reasons = list(run.judge.reasons(run.evidence))
    return run.finish("failed" if reasons else "passed", *reasons)


def install_suite(matrix: Matrix, suite: Suite) -> None:
    """Build and audit its venvs, as for an image that is made where there is no GPU. Writes no result."""
    for environment in suite.environment:
        with envs.prepare(matrix, environment):
            process.say(f"{environment} is ready. No test of {suite.name} was run.")


def _wanted_architectures(matrix: Matrix, suite: Suite) -> list[Architecture]:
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
        placement: hardware.Placement,
        extra_args: Sequence[str],
        folder: Path,
        echo: bool,
        ci_commit: str | None,
    ) -> None:
        self.matrix, self.suite, self.placement = matrix, suite, placement
        self.extra_args, self.echo = extra_args, echo
        self.path = result_path(folder, JobKey(suite.name, placement.architecture.name))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.started = datetime.now(UTC)
        self.arguments = split_arguments(extra_args, matrix.root)
        self.commit, self.concessions = commit_under_test(matrix, ci_commit)
        if extra_args:
            self.concessions.append(Concession(kind="extra_args", detail=printable(shlex.join(extra_args))))
        self.environments: list[EnvironmentReport] = []
        self.evidence: list[Evidence] = []
        self.timings = {"environment": 0.0, "tests": 0.0}

    @property
    def judge(self) -> Judge:
        """Arguments that leave no test out, such as -v, do not lower the bar."""
        left_out = self.arguments.tests or any(run.deselected for run in self.evidence)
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
            if "pytest" not in venv.versions:
                source = self.matrix.environments[environment].uv_lock or f"envs/{environment}.in"
                raise QaError(f"Environment {environment} has no pytest. Add it to {source}.")
            launch.install_plugin(venv.site_packages)
            self.timings["environment"] += time.monotonic() - started
            log = self.path.with_suffix(".log")
            launcher = launch.Launcher(
                self.matrix, self.suite, self.placement, environment, venv, log, self.echo
            )
            for number, step in enumerate(steps, 1):
                if self._out_of_time():
                    break
                parts = [environment] if len(self.suite.environment) > 1 else []
                label = " ".join([*parts, f"step {number}"] if len(steps) > 1 else parts)
                if label and self.echo:
                    process.say(f"{self.suite.name}: {label}")
                self.evidence.append(launcher.run(step, label, self.suite.timeout - self.timings["tests"]))
                self.timings["tests"] += self.evidence[-1].process.seconds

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
        settings = [f"{n}={shlex.quote(os.environ[n])}" for n in _REPEATED_VARIABLES if os.environ.get(n)]
        arguments = ["--", *self.extra_args] if self.extra_args else []
        return printable(" ".join([*settings, shlex.join(["nox", "-s", self.suite.name, *arguments])]))

    def finish(self, status: Status, *reasons: str) -> Result:
        if sharing := self.judge.shared_gpus(self.evidence):
            self.concessions.append(Concession(kind="shared_gpu", detail=sharing))
        finished = datetime.now(UTC)
        timings = self.timings | {"total": (finished - self.started).total_seconds()}
        result = Result(
            suite=self.suite.name,
            architecture=self.placement.architecture.name,
            generation=self.matrix.generation(self.suite),
            status=status,
            reasons=reasons,
            commit=self.commit,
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
            **report.tally(self.evidence),
        )
        if self.echo:  # First, so that the cause shows even when the disk is too full for the files.
            print(report.describe(result, self.path), flush=True)
        report.write_junit(self.path.with_suffix(".xml"), result, self.evidence)
        write_result(result, self.path.parent)
        return result
