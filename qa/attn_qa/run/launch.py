"""Start one step in a venv, with the witness, and bring back its evidence."""

import os
import shlex
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attn_qa import envs, process
from attn_qa.matrix import Matrix, Step, Suite
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.result import Failure
from attn_qa.run import variables, witnessing
from attn_qa.run.calls import Call, Calls
from attn_qa.run.evidence import Evidence, gather
from attn_qa.run.hardware import Placement
from attn_qa.run.outcomes import Outcomes


@dataclass(frozen=True)
class Launcher:
    matrix: Matrix
    suite: Suite
    placement: Placement
    environment: str
    venv: envs.Venv
    log: Path
    echo: bool
    sharding: dict[str, Any]  # The witness's settings for one shard, or none.

    def run(self, step: Step, label: str, timeout: float) -> Evidence:
        with tempfile.TemporaryDirectory(prefix="attn-qa-") as name:
            folder = Path(name)
            settings = self._settings(step, folder)
            finished = process.run(
                [*step.command, *step.args] if step.command else self._pytest(step),
                title=f"{self.suite.name} {label}".strip(),
                env=self._variables(step) | witnessing.begin(folder, settings),
                cwd=self.matrix.root,
                log=self.log,
                timeout=timeout,
                echo=self.echo,
                check=False,
            )
            tests, calls = gather(folder, settings["kernels"], self._refusal, command=bool(step.command))
            if step.command:
                return Evidence(
                    self.environment, label, finished, *_as_one_test(finished, tests, calls), is_command=True
                )
            # A pytest that did not finish has left an earlier run's report, or none.
            junit = Path(tests.junit_path) if tests.junit_path and tests.finished else None
            report = junit.read_bytes() if junit and junit.exists() else b""
        return Evidence(self.environment, label, finished, tests, calls, report)

    def _refusal(self, call: Call) -> str | None:
        environment, origin = self.matrix.environments[self.environment], call.origin
        pinned = environment.hub_kernel if call.kernel == environment.generation else None
        if pinned and origin.hub != (pinned.repository, pinned.revision):
            return f"it came from {origin.file}, and not from {pinned.repository} at {pinned.revision}"
        if not pinned and self.matrix.families[call.kernel].distributions and not origin.installed:
            return f"it came from {origin.file}, which is not the installed distribution's"
        # Other kernels serve as references on a CPU. A generation's call there fails the suite instead.
        if call.kernel not in GENERATIONS.values() and not self.placement.is_named_device(call.device):
            return f"it ran on {call.device}"
        return None

    def _pytest(self, step: Step) -> list[str]:
        # -P keeps the checkout off sys.path, where its sources would hide the wheel built from them.
        safe_path = ["-P"] if self.matrix.environments[self.environment].project == "wheel" else []
        return [
            *(str(self.venv.python), *safe_path, "-m", "pytest"),
            *("-p", f"{witnessing.PACKAGE}.pytest_plugin", f"--rootdir={self.matrix.root}"),
            *(["--color=yes"] if self.echo and sys.stdout.isatty() else []),
            *(step.tests or ()),
            *step.args,
        ]

    def _variables(self, step: Step) -> dict[str, str]:
        environment = self.matrix.environments[self.environment]
        # A warm cache would let a compile suite pass without compiling.
        caches = environment.generation == "fa4" and not self.suite.launches_nothing
        secrets = (name for name, suites in self.matrix.ci.secrets.items() if self.suite.name in suites)
        return {
            **variables.inherited(self.matrix),
            **{name: os.environ[name] for name in secrets if os.environ.get(name)},
            **variables.activated(self.venv.path),
            **(variables.fa4_kernel_cache(envs.home(self.matrix), self.venv.versions) if caches else {}),
            **self.placement.variables,
            **environment.variables,
            **step.variables,
            "ATTN_QA_SUITE": self.suite.name,
            "ATTN_QA_ENVIRONMENT": environment.name,
            "ATTN_QA_GENERATION": environment.generation,
            "ATTN_QA_GPUS": str(len(self.placement.devices)),
        }

    def _settings(self, step: Step, folder: Path) -> dict[str, Any]:
        root, families = self.matrix.root, self.matrix.families
        tests = [Path(test.partition("::")[0]) for test in step.tests or ()]
        # Nearest first: the tests' own folders, then those above them.
        folders = sorted({each for test in tests for each in (test, *test.parents)}, reverse=True)
        return {
            "kernels": witnessing.describe_kernels(
                families, families if self.suite.verify else self.suite.witness
            ),
            "verify": self.suite.verify,
            "command": bool(step.command),
            "junit": None if step.command else str(folder / "junit.xml"),
            "root": str(root),
            "test_paths": [str(root / test) for test in tests],
            "helper_folders": [str(root / each) for each in folders if (root / each).is_dir()],
            "generation": self.matrix.generation(self.suite),
            "architectures": {name: each.capability for name, each in self.matrix.architectures.items()},
            "capability": self.placement.capability,
            "gpus": len(self.placement.devices),
            **self.sharding,
        }


def _as_one_test(finished: process.Finished, inner: Outcomes, calls: Calls) -> tuple[Outcomes, Calls]:
    """If the command ran pytest itself, only the calls of the tests that passed there are in `calls`."""
    test = shlex.join(finished.command)
    tests = Outcomes(collected={test}, started={test}, ended={test}, succeeded={test}, finished=True)
    tests.seconds[test] = finished.seconds
    counted: Counter[Call] = Counter()
    for call, times in calls.counted.items():
        counted[call._replace(test=test)] += times
    if not finished.ok:
        tests.failures[test] = Failure(test=test, message=f"it {finished.ending}:\n{finished.tail}")
    else:  # A script may drop pytest's exit status.
        tests.failures |= {test: next(iter(inner.failures.values()))} if inner.failures else {}
        tests.rerun |= {test} if inner.flaky else set()
    return tests, replace(calls, counted=counted)
