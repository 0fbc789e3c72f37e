"""Gather what the witness wrote in every process of one run."""

import json
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_qa.errors import QaError
from attn_qa.model.result import Failure
from attn_qa.model.violation import choices
from attn_qa.process import Finished
from attn_qa.run.calls import Calls, Refusal, credit
from attn_qa.run.outcomes import Outcomes

MARKED = "it is marked calls"


@dataclass
class Evidence:
    environment: str
    label: str  # Tells this run from the suite's others. Empty when there is only one.
    process: Finished
    tests: Outcomes
    calls: Calls
    junit: bytes = b""
    is_command: bool = False


def gather(
    folder: Path, kernels: Collection[str], refusal: Refusal, *, command: bool
) -> tuple[Outcomes, Calls]:
    events = list(read_events(folder))
    tests = Outcomes()
    for kind, event in events:
        tests.add(kind, event)
    calls = credit(events, tests, refusal, command=command)
    if unmet := dict(_unmet_markers(tests, calls, kernels)):
        tests.failures |= unmet
        calls = credit(events, tests, refusal, command=command)
    return tests, calls


def read_events(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(folder.glob("*.jsonl")):
        # What follows the last newline was cut short by a kill or a full disk.
        lines = path.read_bytes().split(b"\n")[:-1]
        counters = path.with_suffix(".counts")
        counts = array("q", counters.read_bytes() if counters.exists() else b"")
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                raise QaError(f"a test process's report is garbled; is {folder.parent} full?") from None
            if "slot" in event:
                event["count"] = counts[event["slot"]]
            yield event.pop("event"), event


def _unmet_markers(tests: Outcomes, calls: Calls, kernels: Collection[str]) -> Iterator[tuple[str, Failure]]:
    """Judged here and not inside pytest, since the calls may have been made in any process."""
    called: dict[str, set[str]] = defaultdict(set)
    for call in calls.counted:
        called[call.test] |= {call.kernel, f"{call.kernel}:{call.direction}"}
    for test in sorted(tests.passed & tests.required.keys()):
        for name in tests.required[test]:
            if name in called[test]:
                continue
            if name.partition(":")[0] in kernels:
                others = ", ".join(sorted(each for each in called[test] if ":" not in each)) or "no kernel"
                message = f"{MARKED}({name!r}), and called {others}"
            else:
                message = f"{MARKED}({name!r}), which is not watched; {choices(name, kernels)}"
            yield test, Failure(test=test, message=message, file=test.partition("::")[0])
            break
