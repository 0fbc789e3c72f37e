"""Gather what the plugin's processes wrote during one pytest run."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from attn_qa.errors import QaError
from attn_qa.matrix import Direction, Kernel
from attn_qa.model.result import Failure
from attn_qa.process import Finished


class Call(NamedTuple):
    kernel: Kernel
    direction: Direction
    test: str
    rank: int | None
    world: int | None
    device: str | None  # A compute capability or "cpu". None when the call took no torch tensor.
    gpu: str | None


@dataclass
class Evidence:
    environment: str
    label: str  # Tells this run from the suite's others. Empty when there is only one.
    process: Finished
    junit: bytes = b""
    collected: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    ended: set[str] = field(default_factory=set)
    succeeded: set[str] = field(default_factory=set)
    failures: dict[str, Failure] = field(default_factory=dict)
    # Each maps a test to its reason.
    skipped: dict[str, str] = field(default_factory=dict)
    xfailed: dict[str, str] = field(default_factory=dict)
    deselected: dict[str, str] = field(default_factory=dict)
    exit_reason: str | None = None
    finished: bool = False
    calls: Counter[Call] = field(default_factory=Counter)
    worlds: set[int] = field(default_factory=set)
    stand_ins: dict[str, str] = field(default_factory=dict)

    @property
    def _not_passed(self) -> set[str]:
        return {*self.failures, *self.skipped, *self.xfailed}

    @property
    def passed(self) -> set[str]:
        return (self.succeeded & self.ended) - self._not_passed

    @property
    def without_outcome(self) -> set[str]:
        return self.collected - self.passed - self._not_passed

    @property
    def running(self) -> list[str]:
        """The tests under way when pytest ended."""
        return sorted(self.started - self.ended - set(self.failures))

    def read(self, folder: Path) -> None:
        for path in sorted(folder.glob("*.jsonl")):
            # What follows the last newline was cut short by a kill or a full disk.
            for line, times in Counter(path.read_bytes().split(b"\n")[:-1]).items():
                try:
                    event = json.loads(line)
                except ValueError:
                    raise QaError(f"a test process's report is garbled; is {folder.parent} full?") from None
                self._add(event, times)

    def _add(self, event: dict[str, Any], times: int) -> None:
        if event.get("world"):
            self.worlds.add(event["world"])
        match event.pop("event"):
            case "call":
                self.calls[Call(**event)] += times
            case "stand-in":
                self.stand_ins[event["kernel"]] = f"{event['module']} came from {event['file']}"
            case "collected":
                self.collected.update(event["tests"])
            case "deselected":
                self.deselected |= dict.fromkeys(event["tests"], event["reason"])
            case "started":
                self.started.add(event["test"])
            case "report":
                self._add_report(event)
            case "exit":
                self.exit_reason = event["reason"]
            case "finished":
                self.finished = True

    def _add_report(self, report: dict[str, Any]) -> None:
        test = report["test"]
        if report["phase"] == "teardown":
            self.ended.add(test)
        match report["outcome"]:
            case "passed" if report["phase"] == "call":
                self.succeeded.add(test)
            case "failed":
                self.failures.setdefault(test, Failure.model_validate(report))
            case "skipped":
                self.skipped[test] = report["reason"]
            case "xfailed":
                self.xfailed[test] = report["reason"]
