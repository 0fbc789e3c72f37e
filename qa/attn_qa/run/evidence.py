"""Gather what the witness wrote in every process of one run."""

import json
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_qa.model.result import Failure
from attn_qa.model.violation import choices
from attn_qa.process import Finished
from attn_qa.run.calls import Calls, Refusal, credit
from attn_qa.run.outcomes import Outcomes, Sessions
from attn_qa.witness.events import ALARM_FILE

MARKED = "it is marked calls"
# A venv that an earlier attn-qa built starts the witness that it holds.
_FROM_ANOTHER_RELEASE = "unwatched", {"reason": "a process ran with the witness of attn-qa 0.1"}


@dataclass
class Evidence:
    environment: str
    step: int  # From 1, among those of its environment.
    label: str  # Tells this run from the suite's others. Empty when there is only one.
    process: Finished
    tests: Outcomes  # Of all its sessions together.
    sessions: list[Outcomes]  # One for each time that pytest ran.
    calls: Calls
    used_gpu: bool = False
    junit: tuple[bytes, ...] = ()
    is_command: bool = False


def gather(
    folder: Path, kernels: Collection[str], refusal: Refusal, *, command: bool
) -> tuple[Sessions, Calls]:
    events = list(read_events(folder))
    sessions = Sessions()
    for kind, event in events:
        sessions.add(kind, event)
    calls = credit(events, sessions, refusal, command=command)
    unmet = [(tests, dict(_unmet_markers(tests, calls, kernels))) for tests in sessions]
    if any(failures for _, failures in unmet):
        for tests, failures in unmet:
            tests.failures |= failures
        calls = credit(events, sessions, refusal, command=command)
    return sessions, calls


def is_a_test_itself(tests: Outcomes, calls: Calls) -> bool:
    """A command is, unless all that it did was run pytest."""
    return not (tests.testing and all(call.test for call in calls.counted))


def read_events(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """An event `lost` says that some are missing."""
    try:
        alarm = (folder / ALARM_FILE).read_bytes().rstrip(b"\0").decode(errors="replace")
    except FileNotFoundError:
        alarm = "its folder was deleted"
    if alarm:
        yield "lost", {"reason": alarm}
    for path in sorted(folder.glob("*.jsonl")):
        # What follows the last newline was cut short by a kill.
        lines = path.read_bytes().split(b"\n")[:-1]
        counters = path.with_suffix(".counts")
        counts, pages = array("q"), counters.read_bytes() if counters.exists() else b""
        counts.frombytes(pages[: len(pages) - len(pages) % counts.itemsize])
        for line in lines:
            try:
                event = json.loads(line)
                if "slot" in event:
                    event["count"] = counts[event["slot"]]
            except (ValueError, IndexError):
                yield "lost", {"reason": alarm or "a report is garbled"}
            else:
                yield (event.pop("event"), event) if "session" in event else _FROM_ANOTHER_RELEASE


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
