"""Tell faults apart by their causes, and find the small case of each."""

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from attn_qa.fuzz import shrink
from attn_qa.fuzz.fit import fit
from attn_qa.fuzz.records import Fault, Finding, Outcome
from attn_qa.fuzz.shrink import Calls
from attn_qa.fuzz.traits import BACKWARD, traits
from attn_qa.witness.fuzzing.case import STRIDED, Case
from attn_qa.witness.fuzzing.subject import Subject

FATAL = ("crash", "hang")
_MARGINAL = 2  # An error of less than so many bounds comes and goes with any change.
_SIZES = ("batch", "heads", "kv_heads", "dim", "value_dim", "queries", "keys")
_CASES_A_PROCESS, _ONE_TRIED_IN = 10, 4
_TRIES = 3  # A race does not show each time.
_MOST_EARLIER, _MOST_SUSPECTS = 64, 5
_OF_VALUES = ("values", "strength", "seed", "poison", "scale", "mask", "hidden")
_OF_MEMORY = tuple(f"{name}'s strides" for name in STRIDED)
_SINGLE_OPTIONS = ("dtype", "left", "right", "softcap", "deterministic", "dropout", "num_splits")

Method = Callable[[Calls, Subject, shrink.StillFails], Calls]
Run = Callable[[Calls, bool], Outcome]
"""Runs the calls, in a new process if told so, and gives the last one's outcome."""


@dataclass
class Cause:
    calls: Calls
    outcome: Outcome
    first_case: Case
    found_after: float
    needs: frozenset[str]  # The traits that a case must have to count as this cause.
    repeats: bool = True
    count: int = 1
    is_small: bool = False
    cut_short: bool = False

    @property
    def fault(self) -> Fault:
        assert self.outcome.fault is not None
        return self.outcome.fault

    @property
    def is_marginal(self) -> bool:
        return _is_marginal(self.fault)

    def is_in(self, case: Case) -> bool:
        return self.repeats and not self.calls.earlier and self.needs <= traits(case).keys()

    def finding(self) -> Finding:
        return Finding(
            fault=self.fault,
            traits=[name for name in traits(self.calls.case) if name != BACKWARD or self.fault.row is None],
            case=self.calls.case.fields(),
            earlier=[each.fields() for each in self.calls.earlier],
            differences=self.calls.differences,
            first_case=self.first_case.fields(),
            found_after=round(self.found_after, 1),
            count=self.count,
            repeats=self.repeats,
            cut_short=self.cut_short,
            ran=self.outcome.ran,
        )


class Failure(NamedTuple):
    cause: Cause
    history: list[Case]  # What its process had run before.


class Causes:
    """Of one kernel. Its workers share them."""

    def __init__(self, subject: Subject) -> None:
        self.all: list[Cause] = []
        self._subject, self._began, self._lock = subject, time.monotonic(), threading.Lock()
        self._right: Counter[frozenset[str]] = Counter()  # The right cases, by their traits.
        self._queues: dict[str, deque[Failure]] = {}  # By symptom, while a worker looks into one.

    def note_right(self, case: Case) -> None:
        with self._lock:
            self._right[frozenset(traits(case))] += 1

    def is_not_worth_trying(self, case: Case) -> bool:
        """It has a finding's traits, and such cases have mostly failed. A lost process counts for many."""
        for cause in self.all:
            if cause.needs - {BACKWARD} and cause.is_in(case):
                with self._lock:
                    right = sum(count for each, count in self._right.items() if cause.needs <= each)
                if cause.fault.symptom in FATAL and cause.count * _CASES_A_PROCESS > right:
                    return True
                if cause.count > right and case.seed % _ONE_TRIED_IN:
                    return True
        return False

    def add(self, case: Case, outcome: Outcome, history: list[Case], run: Run) -> None:
        """If another worker is looking into the same symptom, it gets this one too: the cause may be one."""
        cause = Cause(Calls(case), outcome, case, time.monotonic() - self._began, frozenset(traits(case)))
        symptom = cause.fault.symptom
        with self._lock:
            is_taken = symptom in self._queues
            queue = self._queues.setdefault(symptom, deque())
            queue.append(Failure(cause, history))
        try:
            while not is_taken:
                self._look_into(*queue[0], run)
                with self._lock:
                    queue.popleft()
                    if not queue:
                        del self._queues[symptom]
                        return
        except BaseException:
            with self._lock:
                del self._queues[symptom]
            for failure in queue:
                self._keep_as_it_is(*failure)
            raise

    def _look_into(self, cause: Cause, history: list[Case], run: Run) -> None:
        """A new process takes seconds, so it is started only where an earlier call may be to blame."""
        if self._is_explained(cause, history, run):
            return
        drawn, symptom = cause.calls, cause.fault.symptom
        shrinks_first = symptom in FATAL or not _has_an_odd_twin(drawn.case, history)
        if shrinks_first:  # An attempt that fails also shows that the fault repeats.
            self._shrink(cause, self._plainest(cause), run)
        if cause.calls == drawn and not self._repeat(cause, history, run):
            if symptom == "hang":  # The machine was busy.
                return
            cause.repeats, cause.is_small = False, True
        elif (cause.calls.earlier or not shrinks_first) and _key(cause) not in map(_key, self.all):
            self._shrink(cause, self._plainest(cause), run)
        self._keep(cause)

    def _plainest(self, cause: Cause) -> Method:
        row = cause.fault.row
        return functools.partial(shrink.plainest, given=[BACKWARD] if row and row.answer[0] == "d" else [])

    def _keep_as_it_is(self, cause: Cause, history: list[Case]) -> None:
        """There is no time left to try anything."""
        for other in self.all:
            is_alike = other.is_in(cause.calls.case) or _follows_alike(other.calls, cause.first_case, history)
            if is_alike and other.fault.symptom == cause.fault.symptom:
                other.count += 1
                return
        cause.cut_short = True
        self._keep(cause)

    def shrink_one(self, run: Run) -> bool:
        """False if none is left."""
        with self._lock:
            cause = next((each for each in self.all if not each.is_small), None)
            if cause is None:
                return False
            cause.is_small = True
        if cause.fault.symptom == "crash":
            self._shrink(cause, shrink.tiny, run)
        elif cause.fault.symptom != "hang":
            self._shrink(cause, shrink.smallest, run, confirm=True)
        return True

    def _keep(self, cause: Cause) -> None:
        cause.needs = frozenset(traits(cause.calls.case))
        with self._lock:
            if same := next((each for each in self.all if _key(each) == _key(cause)), None):
                same.count += 1
            else:
                self.all.append(cause)

    def _is_explained(self, cause: Cause, history: list[Case], run: Run) -> bool:
        """By a cause that was found before. If it fails without that cause too, it goes on without it."""
        alike = [each for each in self.all if each.fault.symptom == cause.fault.symptom]
        for other in alike:
            case = cause.calls.case
            if other.is_marginal and cause.is_marginal:
                other.count += 1
                return True
            if not other.is_in(case):
                continue
            rarest = next((changes for name, changes in traits(case).items() if name in other.needs), None)
            cured = rarest and Calls(fit(case.but(**rarest), self._subject))
            if not cured or not _fails_alike(outcome := run(cured, False), cause.fault):
                other.count += 1
                return True
            cause.calls, cause.outcome = cured, outcome
        for other in alike:
            if _follows_alike(other.calls, cause.first_case, history):
                other.count += 1
                return True
        return False

    def _repeat(self, cause: Cause, history: list[Case], run: Run) -> bool:
        """In a new process: alone, or else after the calls that came before it."""

        def fails(calls: Calls, *, anew: bool = True) -> bool:
            if is_alike := _fails_alike(outcome := run(calls, anew), cause.fault):
                cause.calls, cause.outcome = calls, outcome
            return is_alike

        alone, case = cause.calls, cause.first_case
        if cause.fault.symptom == "hang":
            return fails(alone)
        if any(fails(alone, anew=not attempt) for attempt in range(_TRIES)):
            return True
        if any(fails(Calls(case, (each,))) for each in _suspects(case, history)):
            return True
        if not history or not fails(Calls(case, tuple(history[-_MOST_EARLIER:]))):
            return False
        while len(earlier := cause.calls.earlier) > 1:
            halves = earlier[: len(earlier) // 2], earlier[len(earlier) // 2 :]
            if not any(fails(Calls(case, half)) for half in halves):
                break
        return True

    def _shrink(self, cause: Cause, method: Method, run: Run, *, confirm: bool = False) -> None:
        """In this process. If a library's caches may have misled that, a new one has the last word."""
        start, outcome, fault = cause.calls, cause.outcome, cause.fault

        def still_fails(calls: Calls, anew: bool = False) -> bool:
            if is_alike := _fails_alike(found := run(calls, anew), fault):
                cause.calls, cause.outcome = calls, found
            return is_alike

        def repeats(calls: Calls) -> bool:
            return any(still_fails(calls, anew=not attempt) for attempt in range(_TRIES))

        method(start, self._subject, still_fails)
        may_be_misled = bool(self._subject.compiles) and cause.calls.case.strides != start.case.strides
        if fault.symptom in FATAL or not (confirm or may_be_misled) or repeats(cause.calls):
            return
        cause.calls, cause.outcome = start, outcome
        if repeats(start):
            method(start, self._subject, functools.partial(still_fails, anew=True))
        elif confirm:
            cause.repeats = False


def _is_marginal(fault: Fault) -> bool:
    return fault.excess is not None and fault.excess < _MARGINAL


def _fails_alike(outcome: Outcome, fault: Fault) -> bool:
    """A gross error must not be shrunk into a marginal one."""
    other = outcome.fault
    return other is not None and other.symptom == fault.symptom and _is_marginal(other) <= _is_marginal(fault)


def _key(cause: Cause) -> tuple[object, ...]:
    if not cause.repeats:
        return (cause.fault.symptom,)
    return cause.fault.symptom, cause.calls.differences or cause.needs


def _suspects(case: Case, history: list[Case]) -> list[Case]:
    """Calls that may have filled a cache for this one. Each of the first differs from it in one thing."""
    earlier = [_first_twin(case, history, _OF_MEMORY), *_twins(case, history)[-1:]]
    suspects: list[Case] = []
    for other in filter(None, earlier):
        for name in STRIDED:
            places = case.strides | {name: other.strides.get(name, "")}
            suspects.append(case.but(strides={each: how for each, how in places.items() if how}))
        suspects += (case.but(**{name: x}) for name, x in vars(other).items() if name in _SINGLE_OPTIONS)
        suspects.append(other)
    distinct = [each for i, each in enumerate(suspects) if each != case and each not in suspects[:i]]
    return distinct[:_MOST_SUSPECTS]


def _has_an_odd_twin(case: Case, history: list[Case]) -> bool:
    """An earlier call of the same sizes, which differed in more than its values."""
    return any(set(Calls(case, (each,)).differences) - set(_OF_VALUES) for each in _twins(case, history))


def _twins(case: Case, history: list[Case]) -> list[Case]:
    return [each for each in history if all(getattr(each, name) == getattr(case, name) for name in _SIZES)]


def _first_twin(case: Case, history: list[Case], free: Collection[str]) -> Case | None:
    """The first call that was the same but for its values and the `free` fields."""
    allowed = {*_OF_VALUES, *free}
    return next((each for each in history if allowed.issuperset(Calls(case, (each,)).differences)), None)


def _follows_alike(known: Calls, case: Case, history: list[Case]) -> bool:
    """Whether the first twin of `case` differed from it as the known earlier call does."""
    twin = _first_twin(case, history, known.differences) if known.earlier else None
    return twin is not None and set(known.differences) <= set(Calls(case, (twin,)).differences)
