"""Hold a trial's packages to the lock's speed and accuracy, on a recorded workload."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from attn_qa import envs
from attn_qa.compare import measure, targets, verdict
from attn_qa.compare.records import Settings, Verdict, Workload
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix


@dataclass(frozen=True)
class SpeedCheck:
    workload: Workload
    settings: Settings
    host: targets.Host

    def run(self, matrix: Matrix, name: str, trial: AbstractContextManager[envs.Venv], logs: Path) -> Verdict:
        with (
            trial as moved,
            envs.prepare(matrix, name, capability=self.host.capability) as locked,
            measure.replayer(self.workload, self.settings, logs) as replayer,
        ):
            sides = [
                replace(targets.target(matrix, name, venv, self.host), label=label)
                for label, venv in (("the upgrade", moved), ("the lock", locked))
            ]
            replays = replayer.replay(sides, self.settings.rounds)
            if not replays[1].served:
                why = replays[1].broken or replays[1].outcomes[0].not_served
                raise QaError(f"the lock of {name} serves no call of the workload: {why}")
            return verdict.confirmed(replayer, sides, replays)
