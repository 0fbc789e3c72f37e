"""Search one kernel in walks: a new case, then cases that each differ from the last in one facet."""

import itertools
import random
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from attn_qa.fuzz import extremes
from attn_qa.fuzz.draw import Drawer
from attn_qa.fuzz.findings import Causes
from attn_qa.fuzz.records import Error, Outcome, Search
from attn_qa.fuzz.shrink import Calls
from attn_qa.fuzz.traits import traits
from attn_qa.fuzz.worker import OutOfTime, Worker
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.fuzzing.subject import Subject

_STEPS, _STEPS_A_COMPILE_SECOND = 32, 8
_SEARCHING = 0.92  # Of the time. Then the findings are made small, and the search has what is left.
_GRACE = 10  # Seconds after the end, for looking into a late fault.
_SETBACKS = 2
_RETRIES = 4  # Of a case that found no room.
_MOST_REASONS = 40


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    near: Sequence[Case] = ()
    walks: int | None = None  # The search ends sooner if it has taken so many.


class Tally:
    """The figures of one kernel's search, which its workers add to."""

    def __init__(self, kernel: str) -> None:
        self.search, self._lock = Search(kernel=kernel), threading.Lock()

    def count(self, case: Case, outcome: Outcome) -> None:
        search, status = self.search, outcome.status
        with self._lock:
            _add(search.cases, status)
            if status == "error":
                self.error(outcome.reason, case)
            elif outcome.reason:
                reasons, reason = (
                    search.reasons.setdefault(status, {}),
                    re.sub(r"\b\d+\b", "N", outcome.reason),
                )
                _add(reasons, reason if reason in reasons or len(reasons) < _MOST_REASONS else "others")
            if limit := next((name for name in traits(case) if "2^31" in name or "65,535" in name), None):
                _add(search.large.setdefault(limit, {}), status)
            if status == "right":
                search.backward += case.backward
                for kernel in outcome.ran:
                    _add(search.ran, kernel)
        for phase, seconds in outcome.seconds.items():
            self.spend(phase, seconds)

    def snapshot(self) -> Search:
        with self._lock:
            return self.search.model_copy(deep=True)

    def spend(self, phase: str, seconds: float) -> None:
        with self._lock:
            self.search.seconds[phase] = round(self.search.seconds.get(phase, 0) + seconds, 4)

    def error(self, traceback: str, case: Case | None = None) -> None:
        def gist(text: str) -> str:
            return re.sub(r"\d+", "", text.splitlines()[-1])[:80]

        if same := next(
            (each for each in self.search.errors if gist(each.traceback) == gist(traceback)), None
        ):
            same.count += 1
        else:
            self.search.errors.append(Error(traceback=traceback, case=case.fields() if case else None))


def _add(counts: dict, key: str) -> None:  # type: ignore[type-arg]
    counts[key] = counts.get(key, 0) + 1


class Searcher:
    def __init__(self, kernel: str, subject: Subject, device: str, plan: Plan) -> None:
        self.tally, self.causes = Tally(kernel), Causes(subject)
        self.subject, self.device, self.plan = subject, device, plan
        self._numbers = itertools.count()

    def next_walk(self) -> tuple[Drawer, int] | None:
        """A walk depends only on the seed and its number, and not on the worker that takes it."""
        number = next(self._numbers)
        if self.plan.walks is not None and number >= self.plan.walks:
            return None
        lot = random.Random(f"{self.plan.seed} {self.tally.search.kernel} {number}")
        return Drawer(self.subject, self.device, lot, self.plan.near), self.plan.seed + number

    def work(self, worker: Worker, seconds: float) -> None:
        _Walker(self, worker, seconds).work()


class _Walker:
    def __init__(self, searcher: Searcher, worker: Worker, seconds: float) -> None:
        self._searcher, self._worker = searcher, worker
        self._tally, self._causes = searcher.tally, searcher.causes
        self._end = time.monotonic() + seconds
        self._shrink_from = self._end - seconds * (1 - _SEARCHING)
        self._waiting: deque[tuple[Case, int]] = deque()  # Those that found no room, and how often.

    def work(self) -> None:
        try:
            while walk := self._searcher.next_walk():
                self._walk(*walk)
        except OutOfTime:
            pass
        while self._causes.shrink_one(self._rerun):
            pass

    def _walk(self, drawer: Drawer, turn: int) -> None:
        """It goes on from a case that was right, so that one fault does not hide the next."""
        right: list[Case] = []
        last, setbacks = None, 0
        half = (_STEPS + int(_STEPS_A_COMPILE_SECOND * drawer.subject.compile_seconds)) // 2
        for step in range(1, 2 * half + 1):
            case = drawer.beside(last) if last else drawer.new()
            outcome = self._try(case)
            # A kernel that was slow to compile deserves a few more cases.
            is_new = drawer.subject.compiles and (
                last is None or (last.queries, last.dim) != (case.queries, case.dim)
            )
            if outcome.status == "right":
                right.append(last := case)
                setbacks = 0
            elif outcome.fault and outcome.fault.row and setbacks < _SETBACKS and (is_new or setbacks):
                last, setbacks = case, setbacks + 1
            else:
                last, setbacks = right[-1] if right else None, 0
            if not step % half:
                self._grow(right, drawer, 2 * turn + step // half)

    def _grow(self, right: list[Case], drawer: Drawer, turn: int) -> None:
        if right and self._searcher.device == "cuda" and not self._searcher.plan.near:
            grown_from = max(reversed(right), key=lambda case: case.backward)  # That tries both directions.
            self._try(extremes.grown(grown_from, drawer, turn, extremes.Limits()))
        if self._waiting:
            self._try(*self._waiting.popleft())

    def _try(self, case: Case, tries: int = 0) -> Outcome:
        while time.monotonic() > self._shrink_from and self._causes.shrink_one(self._rerun):
            pass
        if time.monotonic() > self._end:
            raise OutOfTime
        history = list(self._worker.history)
        if self._causes.is_not_worth_trying(case):
            outcome = Outcome(status="not judged", reason="it has the traits of a finding")
        else:
            outcome = self._worker.run(case, self._end)
        if outcome.status == "no room" and tries < _RETRIES:
            self._waiting.append((case, tries + 1))
            return outcome
        self._tally.count(case, outcome)
        if outcome.fault:
            self._causes.add(case, outcome, history, self._rerun)
        elif outcome.status == "right":
            self._causes.note_right(case)
        return outcome

    def _rerun(self, calls: Calls, anew: bool) -> Outcome:
        began = time.monotonic()
        try:
            return rerun(self._worker, calls, anew, self._end + _GRACE)
        finally:
            self._tally.spend("shrinking", time.monotonic() - began)


def rerun(worker: Worker, calls: Calls, anew: bool, until: float) -> Outcome:
    """It waits for room, since its answer decides what a fault is put down to."""
    if anew:
        worker.renew()
    for case in (*calls.earlier, calls.case):
        for _ in range(5 * _RETRIES):
            if (outcome := worker.run(case, until)).status != "no room":
                break
            time.sleep(0.5)
    return outcome
