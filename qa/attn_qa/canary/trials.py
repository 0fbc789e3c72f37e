"""Runs of one suite on other packages than its lock's. No set of packages is run twice."""

from contextlib import AbstractContextManager

from attn_qa import envs
from attn_qa.canary.speed import SpeedCheck
from attn_qa.envs.build.upgrades import Upgrades, versions_in
from attn_qa.envs.lock.lockfile import Lock
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite
from attn_qa.model.result import Result
from attn_qa.process import say
from attn_qa.report.text import printable
from attn_qa.run.suite import run_suite


class Trials:
    def __init__(
        self,
        matrix: Matrix,
        suite: Suite,
        environment: str,
        upgrades: Upgrades,
        speed: SpeedCheck | None = None,
    ) -> None:
        self._matrix, self._suite, self._environment, self._upgrades = matrix, suite, environment, upgrades
        self._speed = speed
        self.undecided: list[str] = []
        self._results: dict[frozenset[tuple[str, str]], Result] = {}
        # Away from the suites' results, where the gate would find them.
        self.folder = (
            envs.home(matrix) / "canary" / "results" / suite.name / matrix.environments[environment].label
        )

    def __len__(self) -> int:
        return len(self._results)

    def passes(self, lock: Lock, what: str) -> bool:
        return self.result(lock, what).status == "passed"

    def result(self, lock: Lock, what: str) -> Result:
        key = frozenset(versions_in(lock).items())
        if key not in self._results:
            self._results[key] = self._run(lock, what)
        return self._results[key]

    def _run(self, lock: Lock, what: str) -> Result:
        def prepare(
            matrix: Matrix, name: str, *, capability: tuple[int, int] | None
        ) -> AbstractContextManager[envs.Venv]:
            if name == self._environment:
                return self._upgrades.prepare(lock, capability)
            return envs.prepare(matrix, name, capability=capability)

        number = len(self) + 1
        say(f"Run {number}: {what}")
        result = run_suite(
            self._matrix, self._suite, results=self.folder / str(number), prepare=prepare, echo=False
        )
        if result.status == "not run":
            raise QaError("\n".join([f"{self._suite.name} cannot run here.", *result.reasons]))
        if (
            self._speed
            and result.status == "passed"
            and versions_in(lock) != versions_in(self._upgrades.locked)
        ):
            trial = self._upgrades.prepare(lock, self._speed.host.capability)
            verdict = self._speed.run(self._matrix, self._environment, trial, self.folder / str(number))
            note = f"on the workload, against the lock: {verdict.status}: {'; '.join(verdict.reasons)}"
            say(printable(f"Run {number}: {note}"))
            if verdict.status == "regressed":
                result = result.model_copy(update={"status": "failed", "reasons": (note,)})
            elif verdict.status == "undecided":
                self.undecided.append(f"Run {number} ({what}) counts as passed, though {note}")
        say(f"Run {number}: {result.status}")
        return result
