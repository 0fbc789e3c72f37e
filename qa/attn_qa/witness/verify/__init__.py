"""Check sampled rows of real kernel calls against float64. docs/verify.md gives the method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..families.family import Family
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

__all__ = ["Finish", "Verdict", "Verifier"]

Begin = Callable[[tuple[Any, ...], dict[str, Any]], tuple[str, Finish | Verdict]]
"""Called before a kernel. It gives the call's kind, and its verdict or what takes the kernel's result."""

_CAPTURING = Verdict("unverified", "graph capture")
_MOST_SAVED = 3  # for each entry point in each process


class Verifier:
    def __init__(self, save_to: str | None) -> None:
        """Reproducers hold the user's tensors, so they are written only if `save_to` names a folder."""
        self._save_to = save_to

    def watch(self, family: Family | None, entry: str, function: Any) -> Begin:
        return _EntryPoint(Reader(family, entry, function), entry, self._save_to).begin


@dataclass(frozen=True)
class _Check:
    """What was read before the kernel ran."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call: Arguments
    problem: Problem
    checksums: Checksums
    depth: Depth


class _EntryPoint:
    def __init__(self, reader: Reader, entry: str, save_to: str | None) -> None:
        self._reader, self._entry, self._save_to = reader, entry, save_to
        self._schedule = Schedule()
        self._checks = self._saved = 0

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Finish | Verdict]:
        try:
            args, kwargs = self._reader.gather(args, kwargs)
        except Unverifiable as reason:
            return "", Verdict("unverified", str(reason))
        if args and getattr(args[0], "is_nested", False):
            return "", Verdict("unverified", "nested tensors")
        configuration = self._schedule.find(args, kwargs)
        if configuration.kind is None:
            try:
                with isolated():
                    configuration.kind = kind_of(self._reader.bind(args, kwargs))
            except Unverifiable as reason:
                return "", Verdict("unverified", str(reason))
        if is_capturing():
            return configuration.kind, _CAPTURING
        configuration.calls += 1
        if configuration.calls < configuration.next_check:
            return configuration.kind, configuration.verdict
        if hindrance := obstacle((*args, *kwargs.values())):
            return configuration.kind, Verdict("unverified", hindrance)
        with isolated():
            return configuration.kind, self._prepare(configuration, args, kwargs)

    def _prepare(
        self, configuration: Configuration, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Finish | Verdict:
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
            verdict = Verdict("wrong", f"{fault.heading}: {fault}\narguments: {call}")
            # Rows out of range can end the process, so they are reported before the call.
            return verdict if isinstance(fault, BadOffsets) else lambda result: verdict
        if _writes_over_an_input(call, problem):
            return configuration.postpone(Verdict("unverified", "an output that overwrites an input"))
        with self._schedule.timed():
            check = _Check(args, kwargs, call, problem, Checksums(problem), depth)
        return lambda result: self._finish(configuration, check, result)

    def _finish(self, configuration: Configuration, check: _Check, result: Any) -> Verdict:
        self._checks += 1
        with isolated(), self._schedule.timed():
            try:
                faults = self._faults(check, result)
            except Unverifiable as reason:
                return configuration.postpone(Verdict("unverified", str(reason)))
        configuration.checked()
        self._schedule.judged_kinds.add(configuration.kind)
        return Verdict("wrong", "\n".join(faults)) if faults else VERIFIED

    def _faults(self, check: _Check, result: Any) -> list[str]:
        arguments = f"arguments: {check.call}"
        if changed := check.checksums.changed():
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
        self, check: _Check, result: Any, answers: dict[str, Tensor], rows: list[Row], notes: list[str]
    ) -> list[str]:
        if self._save_to is None or self._saved >= _MOST_SAVED:
            return []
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


def _writes_over_an_input(call: Arguments, problem: Problem) -> bool:
    """At the caller's wish, as with `out=q`."""
    buffers = [call[name] for name in (("out",) if problem.dout is None else ("dq", "dk", "dv"))]
    inputs = [getattr(problem, name) for name in INPUTS]
    return bool(_addresses(buffers) & _addresses(inputs))


def _addresses(tensors: list[Tensor | None]) -> set[int]:
    return {x.data_ptr() for x in tensors if x is not None and x.numel()}
