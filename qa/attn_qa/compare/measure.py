"""Replay the sample, call by call. The environments take turns, so that heat and load fall on all alike."""

import contextlib
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attn_qa.compare.records import Outcome, Replay, Sampled, Settings, Workload
from attn_qa.compare.worker import Lost, Target, Worker
from attn_qa.process import say
from attn_qa.run import witnessing

_TURN_SECONDS, _LONGEST_TURN = 0.005, 50  # More calls could fill the launch queue.
_FAR_SLOWER = 4


class Replayer:
    def __init__(self, workload: Workload, settings: Settings, folder: Path, logs: Path) -> None:
        self.workload, self.settings, self._folder, self._logs = workload, settings, folder, logs

    def replay(self, targets: Sequence[Target], rounds: int) -> list[Replay]:
        """In fresh processes."""
        with contextlib.ExitStack() as stack:
            sides = []
            for target in targets:
                log = self._logs / f"{target.label}.log"
                sides.append(_Side(target, self.workload.device, self._folder, log, self.settings.timeout))
                stack.callback(sides[-1].close)
            for side in sides:
                side.start()
            for side in sides:  # Only now, since it is timed.
                side.load()
            shuffler = random.Random(0)
            for number, sampled in enumerate(self.workload.sample, 1):
                say(f"Call {number} of {len(self.workload.sample)}")
                _take_turns([side for side in sides if not side.broken], sampled, rounds, shuffler)
            return [side.result() for side in sides]


@contextlib.contextmanager
def replayer(workload: Workload, settings: Settings, logs: Path) -> Iterator[Replayer]:
    with tempfile.TemporaryDirectory(prefix="attn-qa-") as folder:
        witnessing.install_on_path(Path(folder))
        yield Replayer(workload, settings, Path(folder), logs)


def _take_turns(sides: Sequence["_Side"], sampled: Sampled, rounds: int, shuffler: random.Random) -> None:
    ready = {side: seconds for side in sides if (seconds := side.prepare(sampled))}
    fastest = min(ready.values(), default=0)
    for _ in range(rounds):
        for side in shuffler.sample(list(ready), len(ready)):
            # Close rivals make equally many calls: the length of a turn alone can change its time a call.
            typical = max(fastest, ready[side] / _FAR_SLOWER)
            if not side.time(max(1, min(_LONGEST_TURN, round(_TURN_SECONDS / typical)))):
                del ready[side]
    for side in ready:
        side.release()


class _Side:
    """One environment's part. If a call ends its process, the next call gets a new one."""

    def __init__(self, target: Target, device: str, folder: Path, log: Path, timeout: float) -> None:
        self._target, self._device, self._launch = target, device, (target, folder, log, timeout)
        self._worker: Worker | None = Worker(*self._launch)
        self._outcomes: list[dict[str, Any]] = []
        self._import_seconds: float | None = None
        self.broken: str | None = None

    def start(self) -> None:
        self._set_up("start", device=self._device)

    def load(self) -> None:
        answer = self._set_up("load", generation=self._target.generation, hub=self._target.hub_kernel)
        if self._import_seconds is None:
            self._import_seconds = answer.get("seconds")

    def prepare(self, sampled: Sampled) -> float | None:
        """Roughly the seconds of one call, if it is served."""
        if self._worker is None:
            self._worker = Worker(*self._launch)
            self.start()
            self.load()
        self._outcomes.append({})
        answer = self._ask("prepare", call=sampled.call.model_dump(), training=sampled.training)
        estimate: float | None = answer.pop("estimate", None)
        self._outcomes[-1] |= answer
        return estimate

    def time(self, calls: int) -> bool:
        if answer := self._ask("time", calls=calls):
            self._outcomes[-1].setdefault("seconds", []).append(answer["seconds"])
        return bool(answer)

    def release(self) -> None:
        self._ask("release")

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def result(self) -> Replay:
        return Replay(
            environment=self._target.label,
            versions=self._target.versions,
            concessions=self._target.concessions,
            broken=self.broken,
            import_seconds=self._import_seconds or 0,
            outcomes=() if self.broken else tuple(map(Outcome.model_validate, self._outcomes)),
        )

    def _set_up(self, request: str, **arguments: object) -> dict[str, Any]:
        try:
            answer = self._worker.ask(request, **arguments) if self._worker else {}
        except Lost as reason:
            answer = {"broken": str(reason)}
        if "broken" in answer:
            self.broken = answer["broken"]
            self.close()
        return answer

    def _ask(self, request: str, **arguments: object) -> dict[str, Any]:
        try:
            return self._worker.ask(request, **arguments) if self._worker else {}
        except Lost as reason:
            self._outcomes[-1] = {"not_served": str(reason), "fault": True}
            self.close()
            return {}
