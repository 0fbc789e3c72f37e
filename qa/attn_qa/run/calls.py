"""The kernel calls of one run, and which of them count."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attn_qa.model.fields import Direction
from attn_qa.model.result import CallKind, Checking, KernelCalls, Verification
from attn_qa.run.outcomes import Outcomes, Sessions

# As numbered in witness/attempts.py.
_PHASES = (None, "made in a fixture that all tests share", "made in a test's teardown")
_KNOWN_FAULT = "wrong in a test that is expected to fail"
_HUB_SNAPSHOT = re.compile(r"/(?:models|kernels)--([^/]+)/snapshots/([0-9a-f]+)/")
_Kind = tuple[str, Direction, str]


class Origin(NamedTuple):
    file: str
    package: str | None = None
    version: str | None = None
    installed: bool = False

    @property
    def hub(self) -> tuple[str, str] | None:
        """The repository and revision, for a file in Hugging Face's cache."""
        match = _HUB_SNAPSHOT.search(self.file)
        return (match[1].replace("--", "/"), match[2]) if match else None


class Call(NamedTuple):
    kernel: str
    direction: Direction
    test: str  # Empty outside any.
    rank: int | None
    world: int | None
    device: str | None  # A compute capability or "cpu". None when the call took no torch tensor.
    gpu: str | None
    device_name: str | None = None
    origin: Origin = Origin("")
    kind: str = ""  # Its dtype and options, where answers are checked.


class Caller(NamedTuple):
    kernel: str
    origin: Origin
    device: str | None  # Its name.
    dtype: str | None
    line: str | None
    reasons: tuple[str, ...]  # The library's own, for having fallen back to this kernel.


class WrongAnswer(NamedTuple):
    kernel: str
    entry: str
    test: str
    line: str | None
    rank: int | None
    detail: str  # Of the first.
    direction: Direction
    first: str  # Which call that was.
    time: float
    count: int  # type: ignore[assignment]  # How many were wrong there.

    def __str__(self) -> str:
        places = [self.test and f"in {self.test}", self.line and f"at {self.line}"]
        places.append(None if self.rank is None else f"in rank {self.rank}")
        heading = " ".join(filter(None, [f"wrong answer from {self.kernel} ({self.entry})", *places]))
        heading += f", in {self.direction} {self.first}" + (
            f" and {self.count - 1} more" if self.count > 1 else ""
        )
        return "\n    ".join([f"{heading}:", *self.detail.splitlines()])


Refusal = Callable[[Call], str | None]
"""Why a call is not of the kernel that was asked for, if it is not."""


@dataclass
class Calls:
    counted: Counter[Call] = field(default_factory=Counter)
    uncounted: Counter[tuple[Call, str]] = field(default_factory=Counter)  # With the reason.
    ran: set[Call] = field(default_factory=set)  # Every real call, counted or not.
    verdicts: Counter[tuple[Call, str, str]] = field(default_factory=Counter)  # With a status and a reason.
    checks: Counter[tuple[Call, str]] = field(default_factory=Counter)
    checking: dict[tuple[int, str], dict[str, float]] = field(
        default_factory=dict
    )  # By the seed and process.
    wrong: list[WrongAnswer] = field(default_factory=list)  # The earliest first.
    callers: set[Caller] = field(default_factory=set)
    ranks: set[tuple[int | None, int | None]] = field(default_factory=set)  # Each with its world's size.
    processes: int = 0  # Of a command. Under a suite's own pytest only ranks announce themselves.
    unwatched: set[str] = field(default_factory=set)  # Where any kernel may have run unseen.
    lost: set[str] = field(default_factory=set)  # Why reports are missing.
    unseen: dict[str, str] = field(default_factory=dict)  # The attention that is known to have, and how.
    python_files: set[str] = field(default_factory=set)  # Those that a command ran without pytest.
    contexts: set[str] = field(default_factory=set)  # The capabilities of the GPUs that had a CUDA context.

    @property
    def blind_spots(self) -> list[str]:
        return sorted([*self.unwatched, *self.lost, *(" ".join(each) for each in self.unseen.items())])

    @property
    def worlds(self) -> set[int]:
        return {size for _, size in self.ranks if size}


def credit(
    events: Sequence[tuple[str, dict[str, Any]]], sessions: Sessions, refusal: Refusal, *, command: bool
) -> Calls:
    """Only a passing test's own calls count. In a `command`, so do those with no pytest above them."""
    calls, launchers = Calls(), _launchers(events)
    passed = {id(tests): tests.passed for tests in sessions}
    outside = Outcomes()
    for kind, event in events:
        attempt = event.get("attempt")
        tests = sessions.of(attempt) or outside
        test = tests.test_of.get(attempt or "", "")
        expected_to_fail = test in tests.xfailed
        if kind == "unwatched":
            calls.unwatched.add(event["reason"])
        elif kind == "lost":
            calls.lost.add(f"a process could not report to TMPDIR: {event['reason']}")
        elif kind == "unseen":
            calls.unseen[event["kernel"]] = event["how"]
        elif kind == "caller":
            fields = event | {"origin": Origin(**event["origin"]), "reasons": tuple(event["reasons"])}
            calls.callers.add(Caller._make(fields[key] for key in Caller._fields))
        elif kind == "python files":
            calls.python_files.update(event["files"])
        elif kind == "context":
            calls.contexts.add(event["capability"])
        elif kind == "process":
            calls.processes += 1
            is_rank = event["world"] and event["world"] not in launchers
            if is_rank and not expected_to_fail and test not in tests.skipped:
                calls.ranks.add((event["rank"], event["world"]))
        elif kind == "checking":
            seconds = calls.checking.setdefault((event["seed"], event["process"]), {})
            seconds[event["checks"]] = round(event["count"] / 1e9, 4)
        elif kind == "wrong" and not expected_to_fail:
            calls.wrong.append(
                WrongAnswer(test=test, **{key: event[key] for key in WrongAnswer._fields if key != "test"})
            )
        elif kind == "counter" and event["count"]:
            fields = event | {"test": test, "origin": Origin(**event["origin"])}
            call = Call._make(fields[key] for key in Call._fields)
            why_not = refusal(call)
            if event["verdict"] and not expected_to_fail:
                calls.verdicts[call, event["verdict"][0], event["verdict"][1]] += event["count"]
                calls.checks.update({(call, name): event["count"] for name in event["checks"].split()})
            elif event["verdict"] and event["verdict"][0] == "wrong":  # It can be accepted.
                calls.verdicts[call, "unverified", _KNOWN_FAULT] += event["count"]
            if not event["returned"]:
                continue
            if not why_not:
                calls.ran.add(call)
            if event["importing"]:
                why_not = why_not or "made while a module was being imported"
            elif not test and not (command and attempt is None):
                why_not = why_not or "made outside any test"
            elif test and (test not in passed[id(tests)] or attempt in tests.failed_attempts):
                why_not = why_not or "made in a test that did not pass"
            if why_not := why_not or _PHASES[event["phase"] if test else 0]:
                calls.uncounted[call, why_not] += event["count"]
            else:
                calls.counted[call] += event["count"]
                calls.ranks.update([(call.rank, call.world)] if call.world else [])
    calls.wrong.sort(key=lambda wrong: wrong.time)
    # A group in which no rank called anything may have had other work.
    worlds = calls.worlds
    joined = {(event["rank"], event["world"]) for kind, event in events if kind == "joined"}
    calls.ranks |= {(rank, world) for rank, world in joined if world in worlds}
    return calls


def _launchers(events: Iterable[tuple[str, dict[str, Any]]]) -> set[int]:
    """The sizes of the worlds whose one rank here only started another world, as torchrun does in a pod."""
    started_others: set[int] = set()
    ranks: dict[int, set[int]] = defaultdict(set)
    called: set[int] = set()
    for kind, event in events:
        if world := event.get("world"):
            ranks[world].add(event["rank"])
            called.update([world] if kind == "counter" else [])
            started_others.update({event.get("outer_world") or world} - {world})
    return {world for world in started_others - called if len(ranks[world]) == 1}


def by_rank(runs: Iterable[Calls], environment: str | None = None) -> list[KernelCalls]:
    totals: Counter[tuple[Any, ...]] = Counter()
    for run in runs:
        for call, times in run.counted.items():
            totals[call.kernel, call.direction, call.world or 0, call.rank] += times
    return [
        KernelCalls(
            kernel=kernel,
            direction=direction,
            calls=calls,
            rank=rank,
            world_size=world or None,
            environment=environment,
        )
        for (kernel, direction, world, rank), calls in sorted(totals.items())
    ]


def by_test(runs: Iterable[Calls]) -> dict[str, dict[str, int]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for run in runs:
        for call, times in run.counted.items():
            if call.test:
                totals[call.test][f"{call.kernel} {call.direction}"] += times
    return {test: dict(totals[test]) for test in sorted(totals)}


def reasons_uncounted(runs: Iterable[Calls]) -> dict[str, tuple[str, ...]]:
    reasons: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for call, reason in run.uncounted:
            reasons[call.kernel].add(reason)
    return {kernel: tuple(sorted(each)) for kernel, each in sorted(reasons.items())}


def kinds(calls: Calls) -> list[CallKind]:
    verdicts: dict[_Kind, Counter[tuple[str, str]]] = defaultdict(Counter)
    for (call, status, reason), times in calls.verdicts.items():
        verdicts[_kind(call)][status, reason] += times
    counted = set(map(_kind, calls.counted))
    return [
        CallKind(
            kernel=kernel,
            direction=direction,
            description=description,
            counts=(kernel, direction, description) in counted,
            verified=max(0, found["verified", ""] + found["in part", ""]),
            unverified={
                reason: times for (status, reason), times in (+found).items() if status == "unverified"
            },
        )
        for (kernel, direction, description), found in sorted(verdicts.items())
    ]


def _kind(call: Call) -> _Kind:
    """One name covers kernels for a CPU and for a GPU, and neither can vouch for the other."""
    device = "cuda" if call.device not in (None, "cpu") else call.device
    return call.kernel, call.direction, ", ".join(filter(None, [device, call.kind]))


def verification(runs: Iterable[Calls]) -> dict[str, Verification]:
    """A verdict that came late has taken the place of an earlier one, by a count of -1 under that."""
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    checks: dict[str, Counter[str]] = defaultdict(Counter)
    for run in runs:
        for (call, status, reason), times in run.verdicts.items():
            statuses[call.kernel].update({status: times, call.direction: times})
            if status == "unverified":
                reasons[call.kernel][reason] += times
        for (call, name), times in run.checks.items():
            checks[call.kernel][name] += times
    return {
        kernel: Verification(
            verified=each["verified"],
            in_part=each["in part"],
            repeats=each["repeat"],
            wrong=each["wrong"],
            unverified=+reasons[kernel],
            backward=each["backward"],
            checks=dict(sorted(checks[kernel].items())),
        )
        for kernel, each in sorted((kernel, +each) for kernel, each in statuses.items())
    }


def checking(calls: Calls) -> Checking | None:
    if not calls.checking:
        return None
    (seed, _), seconds = max(calls.checking.items(), key=lambda each: sum(each[1].values()))
    return Checking(seed=seed, seconds=seconds)
