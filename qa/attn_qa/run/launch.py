"""Start one step in a venv, with the witness, and bring back its evidence."""

import contextlib
import os
import shlex
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_qa import envs, process
from attn_qa.fuzz.worker import Target
from attn_qa.matrix import Matrix, Step, Suite
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.result import Failure
from attn_qa.run import fuzzing, variables, witnessing
from attn_qa.run.calls import Call, Calls
from attn_qa.run.evidence import Evidence, gather, is_a_test_itself
from attn_qa.run.hardware import Placement
from attn_qa.run.lookout import Lookout
from attn_qa.run.outcomes import Outcomes, Sessions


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

    def run(self, step: Step, number: int, label: str, timeout: float) -> Evidence:
        needs_gpu = self.placement.architecture.needs_gpu
        with tempfile.TemporaryDirectory(prefix="attn-qa-") as name:
            folder = Path(name)
            settings, lookout = self._settings(step), Lookout(folder)
            own = self._variables(step)
            if self.matrix.environments[self.environment].existing:
                own = witnessing.through_path(folder, settings, own)
            looks = self.suite.verify or needs_gpu
            with lookout.looking(for_cuda=needs_gpu) if looks else contextlib.nullcontext():
                finished = self._execute(step, label, witnessing.begin(folder, settings, own), timeout)
            watched = [name for name, family in settings["kernels"].items() if family["watched"]]
            sessions, calls = gather(folder, watched, self._refusal, command=bool(step.command))
            junit = _junit(sessions)
        calls.unwatched |= lookout.unwatched if self.suite.verify else set()
        tests = sessions.together()
        if step.command:
            _add_the_command(finished, tests, calls)
        return Evidence(
            self.environment,
            number,
            label,
            finished,
            tests,
            list(sessions),
            calls,
            used_gpu=needs_gpu and self._used_gpu(calls, lookout),
            junit=junit,
            is_command=bool(step.command),
        )

    def _execute(self, step: Step, label: str, env: dict[str, str], timeout: float) -> process.Finished:
        if self.suite.fuzz:
            device = "cuda" if self.placement.architecture.needs_gpu else "cpu"
            target = Target(self.venv.python, env, witnessing.PACKAGE, device)
            return fuzzing.search(self.matrix, self.suite, step, target, self.log, self.echo)
        return process.run(
            [*step.command, *step.args] if step.command else self._pytest(step),
            title=f"{self.suite.name} {label}".strip(),
            env=env,
            cwd=self.matrix.root,
            log=self.log,
            timeout=timeout,
            echo=self.echo,
            check=False,
        )

    def _used_gpu(self, calls: Calls, lookout: Lookout) -> bool:
        # A built-in kernel that took no tensor took pointers. Anyone else's may have run anywhere.
        devices = {call.device for call in calls.ran if call.device or call.kernel not in self.matrix.kernels}
        if any(map(self.placement.architecture.is_device, devices | calls.contexts)):
            return True
        # From outside, one GPU cannot be told from another.
        return lookout.saw_cuda_context and not self.placement.machine.mixed

    def _refusal(self, call: Call) -> str | None:
        environment, origin = self.matrix.environments[self.environment], call.origin
        pinned = environment.hub_kernel if call.kernel == environment.generation else None
        if pinned and origin.hub != (pinned.repository, pinned.revision):
            return f"it came from {origin.file}, and not from {pinned.repository} at {pinned.revision}"
        if not pinned and self.matrix.families[call.kernel].distributions and not origin.installed:
            return f"it came from {origin.file}, which is not the installed distribution's"
        is_copy = not pinned and call.kernel in GENERATIONS.values() and origin.package not in GENERATIONS
        if is_copy and (call.kernel == environment.generation or call.kernel not in self.suite.witness):
            return f"it was the copy in {origin.package}"
        # Other kernels serve as references on a CPU. A generation's call there fails the suite instead.
        if call.kernel not in GENERATIONS.values() and not self.placement.architecture.is_device(call.device):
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
            **(
                variables.existing(self.venv.python)
                if environment.existing
                else variables.activated(self.venv.path)
            ),
            **(variables.fa4_kernel_cache(envs.home(self.matrix), self.venv.versions) if caches else {}),
            **self.placement.variables,
            **environment.variables,
            **step.variables,
            "ATTN_QA_SUITE": self.suite.name,
            "ATTN_QA_ENVIRONMENT": environment.name,
            "ATTN_QA_GENERATION": environment.generation,
            "ATTN_QA_GPUS": str(len(self.placement.devices)),
        }

    def _settings(self, step: Step) -> dict[str, Any]:
        root, families = self.matrix.root, self.matrix.families
        tests = [Path(test.partition("::")[0]) for test in step.tests or ()]
        # Nearest first: the tests' own folders, then those above them.
        folders = sorted({each for test in tests for each in (test, *test.parents)}, reverse=True)
        return {
            "kernels": witnessing.describe_kernels(
                families, self.suite.witness, pytorch=self.suite.verify, verify=self.suite.verify
            ),
            "verify": self.suite.verify,
            "command": bool(step.command),
            "suite": self.suite.name,
            "root": str(root),
            "helper_folders": [str(root / each) for each in folders if (root / each).is_dir()],
            "generation": self.matrix.generation(self.suite),
            "architectures": {name: each.capability for name, each in self.matrix.architectures.items()},
            "capability": self.placement.capability,
            "gpus": len(self.placement.devices),
            **self.sharding,
        }


def _junit(sessions: Sessions) -> tuple[bytes, ...]:
    """A pytest that did not finish has left an earlier run's report, or none."""
    paths = (Path(each.junit_path) for each in sessions if each.junit_path and each.status is not None)
    return tuple(path.read_bytes() for path in dict.fromkeys(paths) if path.exists())


def _add_the_command(finished: process.Finished, tests: Outcomes, calls: Calls) -> None:
    if finished.ok and not is_a_test_itself(tests, calls):
        return
    test = shlex.join(finished.command)
    for names in (tests.collected, tests.started, tests.ended, tests.succeeded):
        names.add(test)
    tests.seconds[test] = finished.seconds
    counted: Counter[Call] = Counter()
    for call, times in calls.counted.items():
        counted[call._replace(test=call.test or test)] += times
    calls.counted = counted
    if not finished.ok:
        tests.failures[test] = Failure(test=test, message=f"it {finished.ending}:\n{finished.tail}")
