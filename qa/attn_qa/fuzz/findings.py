"""Tell faults apart by their causes, and find the small case of each."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from attn_qa.fuzz import shrink
from attn_qa.fuzz.fit import fit
from attn_qa.fuzz.records import Fault, Finding, Outcome
from attn_qa.fuzz.shrink import Calls
from attn_qa.fuzz.traits import BACKWARD, traits
from attn_qa.fuzz.worker import OutOfTime
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.fuzzing.subject import Subject

FATAL = ("crash", "hang")
_MARGINAL = 2  # An error of less than so many bounds comes and goes with any change.
_SIZES = ("batch", "heads", "kv_heads", "dim", "value_dim", "queries", "keys")
_TRIES = 3  # A race does not show each time.
_MOST_EARLIER = 64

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
            ran=self.outcome.ran,
        )


class Causes:
    """Of one kernel. Its workers share them."""

    def __init__(self, subject: Subject) -> None:
        self.all: list[Cause] = []
        self._subject, self._began, self._lock = subject, time.monotonic(), threading.Lock()

    def is_fatal(self, case: Case) -> bool:
        """Whether it has all that a crash or a hang needs, which is too slow to meet again and again."""
        fatal = [each for each in self.all if each.fault.symptom in FATAL and each.needs - {BACKWARD}]
        return any(each.is_in(case) and (each.count > 1 or each.fault.symptom == "hang") for each in fatal)

    def add(self, case: Case, outcome: Outcome, history: list[Case], parent: Case | None, run: Run) -> None:
        """`history` is what its process had run before. `parent` is the case that it was drawn beside."""
        cause = Cause(Calls(case), outcome, case, time.monotonic() - self._began, frozenset(traits(case)))
        try:
            if self._is_explained(cause, history, run):
                return
            if not self._repeat(cause, history, parent, run):
                if cause.fault.symptom == "hang":  # The machine was busy.
                    return
                cause.repeats, cause.is_small = False, True
            elif cause.fault.symptom != "hang":
                self._shrink(cause, shrink.plainest, run)
        except OutOfTime:
            self._keep(cause)
            raise
        self._keep(cause)

    def shrink_one(self, run: Run) -> bool:
        """False if none is left."""
        with self._lock:
            cause = next((each for each in self.all if not each.is_small), None)
            if cause is None:
                return False
            cause.is_small = True
        if cause.fault.symptom != "hang":
            self._shrink(cause, shrink.smallest, run)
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
            if any(_differs_alike(other.calls, cause.first_case, each) for each in history):
                other.count += 1
                return True
        return False

    def _repeat(self, cause: Cause, history: list[Case], parent: Case | None, run: Run) -> bool:
        """In a new process: alone, or else after the calls that came before it."""

        def fails(calls: Calls, *, anew: bool = True) -> bool:
            if is_alike := _fails_alike(outcome := run(calls, anew), cause.fault):
                cause.calls, cause.outcome = calls, outcome
            return is_alike

        alone, tries = cause.calls, 1 if cause.fault.symptom == "hang" else _TRIES
        if any(fails(alone, anew=not attempt) for attempt in range(tries)):
            return True
        if cause.fault.symptom == "hang":
            return False
        case = cause.first_case
        twins = [each for each in history if each != case and _has_its_sizes(each, case)]
        if parent and fails(Calls(case, (parent,))):
            return True
        if not any(fails(Calls(case, tuple(each))) for each in (twins, history[-_MOST_EARLIER:]) if each):
            return False
        while len(earlier := cause.calls.earlier) > 1:
            halves = earlier[: len(earlier) // 2], earlier[len(earlier) // 2 :]
            if not any(fails(Calls(case, half)) for half in halves):
                break
        return True

    def _shrink(
        self, cause: Cause, method: Callable[[Calls, Subject, shrink.StillFails], Calls], run: Run
    ) -> None:
        """First in one process. A library's caches may mislead that, so a new one has the last word."""
        start, fault = (cause.calls, cause.outcome), cause.fault
        for anew in (False, True):

            def still_fails(calls: Calls, anew: bool = anew) -> bool:
                if is_alike := _fails_alike(outcome := run(calls, anew), fault):
                    cause.calls, cause.outcome = calls, outcome
                return is_alike

            method(cause.calls, self._subject, still_fails)
            if anew or cause.calls == start[0] or fault.symptom in FATAL:
                return
            if any(still_fails(cause.calls, not attempt) for attempt in range(_TRIES)):
                return
            cause.calls, cause.outcome = start


def _is_marginal(fault: Fault) -> bool:
    return fault.excess is not None and fault.excess < _MARGINAL


def _fails_alike(outcome: Outcome, fault: Fault) -> bool:
    """A gross error must not be shrunk into a marginal one."""
    other = outcome.fault
    return other is not None and other.symptom == fault.symptom and _is_marginal(other) <= _is_marginal(fault)


def _key(cause: Cause) -> tuple[object, ...]:
    if not cause.repeats:
        return (cause.fault.symptom,)
    return cause.fault.symptom, cause.needs, cause.calls.differences


def _has_its_sizes(first: Case, second: Case) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in _SIZES)


def _differs_alike(known: Calls, case: Case, earlier: Case) -> bool:
    """Whether `case` came after a twin that differs as the known earlier call does."""
    if not known.earlier or not _has_its_sizes(case, earlier):
        return False
    return set(known.differences) <= set(Calls(case, (earlier,)).differences)
