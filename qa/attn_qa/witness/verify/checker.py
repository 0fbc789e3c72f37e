"""Take the calls of one entry point from their arguments to a verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..reading.arguments import Arguments
from ..reading.errors import BadOffsets, Misuse, Unverifiable, WrongForm
from ..reading.problem import INPUTS, Problem, read_answers
from ..reading.reader import Reader
from . import reproducer
from .checksums import Checksums
from .isolation import is_capturing, isolated, obstacle
from .judge import Row, judge
from .kinds import kind_of
from .report import describe
from .sample import Depth
from .schedule import Configuration, Schedule
from .verdict import VERIFIED, Finish, Verdict

_CAPTURING = Verdict("unverified", "graph capture")
_MOST_SAVED = 3  # for each entry point in each process


@dataclass(frozen=True)
class Check:
    """All that a verdict needs besides the kernel's result."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call: Arguments
    problem: Problem
    written_inputs: Callable[[], list[str]]
    depth: Depth


class Checker:
    def __init__(self, entry: str, save_to: str | None, *, repeatable: bool) -> None:
        self._entry, self._save_to, self._repeatable = entry, save_to, repeatable
        self._schedule = Schedule()
        self._checks = self._saved = 0

    def _without_a_check(self, configuration: Configuration, values: tuple[Any, ...]) -> Verdict | None:
        """The verdict of a call that is not due, or cannot be checked now."""
        if is_capturing():
            return _CAPTURING
        configuration.calls += 1
        if configuration.calls < configuration.next_check:
            return configuration.verdict
        hindrance = obstacle(values)
        return Verdict("unverified", hindrance) if hindrance else None

    def _finish(self, configuration: Configuration, check: Check, result: Any) -> Verdict:
        self._checks += 1
        with isolated(), self._schedule.timed():
            try:
                faults = self._faults(check, result)
            except Unverifiable as reason:
                return configuration.postpone(Verdict("unverified", str(reason)))
        configuration.checked()
        self._schedule.judged_kinds.add(configuration.kind)
        return Verdict("wrong", "\n".join(faults)) if faults else VERIFIED

    def _faults(self, check: Check, result: Any) -> list[str]:
        arguments = f"arguments: {check.call}"
        if changed := check.written_inputs():
            return [f"the kernel wrote into its input: {', '.join(changed)}", arguments]
        try:
            answers = read_answers(check.problem, result)
        except WrongForm as fault:
            return [str(fault), arguments]
        rows = judge(check.problem, answers, self._checks, check.depth)
        if rows[0].excess <= 1:
            return []
        lines = [*describe(rows), arguments]
        return [*lines, *self._save(check, result, answers, rows, lines)]

    def _save(
        self, check: Check, result: Any, answers: dict[str, Tensor], rows: list[Row], notes: list[str]
    ) -> list[str]:
        if self._save_to is None or self._saved >= _MOST_SAVED:
            return []
        if not self._repeatable:
            return ["no reproducer was saved: its arguments are more than tensors and numbers"]
        self._saved += 1
        views = {"k": check.problem.k, "v": check.problem.v, **answers}
        wrong = [row for row in rows if row.excess > 1]
        try:
            path = reproducer.save(
                self._save_to, self._entry, check.args, check.kwargs, result, views, wrong, notes
            )
        except Exception as error:  # a full disk must not turn a wrong answer into an unverified one
            return [f"no reproducer was saved: {error!r}"]
        return [f"to repeat it: python {path}"]


class FamilyChecker(Checker):
    """It reads a call before the kernel runs."""

    def __init__(self, reader: Reader, entry: str, save_to: str | None) -> None:
        super().__init__(entry, save_to, repeatable=reader.family.gather is None)
        self._reader = reader

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Finish | Verdict]:
        try:
            args, kwargs = self._reader.gather(args, kwargs)
            if getattr(args[0] if args else kwargs.get("q"), "is_nested", False):
                raise Unverifiable("nested tensors")
            configuration = self._schedule.find(args, kwargs)
            if configuration.kind is None:
                with isolated():
                    configuration.kind = kind_of(self._reader.bind(args, kwargs), self._reader.family.words)
        except Unverifiable as reason:
            return "", Verdict("unverified", str(reason))
        kind = configuration.kind
        if verdict := self._without_a_check(configuration, (*args, *kwargs.values())):
            return kind, verdict
        with isolated():
            step = self._prepare(configuration, args, kwargs)
        return kind, step if isinstance(step, Verdict) else lambda result: (kind, step(result))

    def _prepare(
        self, configuration: Configuration, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], Verdict] | Verdict:
        call = self._reader.bind(args, kwargs)
        if (depth := self._schedule.depth(configuration, call)) is None:
            return configuration.postpone()
        # Should anything below raise, the calls that follow are not slowed by raising again.
        # Other threads' calls get this verdict too, until the check ends.
        configuration.postpone(Verdict("unverified", "an earlier check did not finish"))
        try:
            problem = self._reader.read(call)
        except Unverifiable as reason:
            return configuration.settle(Verdict("unverified", str(reason)))
        except Misuse as fault:
            configuration.checked()
            verdict = misused(fault, call)
            # Rows out of range can end the process, so they are reported before the call.
            return verdict if isinstance(fault, BadOffsets) else lambda result: verdict
        if _writes_over_an_input(call, problem):
            return configuration.postpone(Verdict("unverified", "an output that overwrites an input"))
        with self._schedule.timed():
            check = Check(args, kwargs, call, problem, Checksums(problem).changed, depth)
        return lambda result: self._finish(configuration, check, result)


def misused(fault: Misuse, call: Arguments) -> Verdict:
    return Verdict("wrong", f"{fault.heading}: {fault}\narguments: {call}")


def _writes_over_an_input(call: Arguments, problem: Problem) -> bool:
    """At the caller's wish, as with `out=q`."""
    buffers = [call[name] for name in (("out",) if problem.dout is None else ("dq", "dk", "dv"))]
    inputs = [getattr(problem, name) for name in INPUTS]
    return bool(_addresses(buffers) & _addresses(inputs))


def _addresses(tensors: list[Tensor | None]) -> set[int]:
    return {x.data_ptr() for x in tensors if x is not None and x.numel()}
