"""Check sampled rows of real kernel calls against float64. docs/verify.md gives the method."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import aten, flash, reproducer
from .arguments import Arguments, Signature
from .isolation import is_capturing, isolated, obstacle
from .judge import Row, judge
from .problem import Problem
from .report import describe
from .sample import Depth
from .schedule import Configuration, Schedule
from .verdict import VERIFIED, BadCount, BadOffsets, Finish, Unverifiable, Verdict

__all__ = ["Finish", "Verdict", "Verifier"]

_CAPTURING = Verdict("unverified", "graph capture")
_MOST_SAVED = 3  # for each entry point in each process


class Verifier:
    def __init__(self, save_to: str | None) -> None:
        """Reproducers hold the user's tensors, so they are written only if `save_to` names a folder."""
        self._save_to = save_to

    def watch(
        self, convention: str, entry: str, direction: str, function: Any
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Finish | Verdict]:
        """Returns what to call before each call of `function`. A `Finish` then takes that call's result."""
        if convention in ("fa2", "fa3", "fa4", "aten"):
            return _EntryPoint(convention, entry, function, self._save_to).begin
        reason = "a cuDNN frontend graph" if convention == "cudnn" else "a kernel with unknown arguments"
        verdict = Verdict("unverified", reason)
        return lambda args, kwargs: verdict


class _EntryPoint:
    def __init__(self, convention: str, entry: str, function: Any, save_to: str | None) -> None:
        self._convention, self._entry, self._save_to = convention, entry, save_to
        self._name = entry.rpartition(":")[2].partition(".")[0]
        self._signature = Signature(convention, self._name, function)
        self._schedule = Schedule()
        self._checks = self._saved = 0

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish | Verdict:
        if is_capturing():
            return _CAPTURING
        if args and getattr(args[0], "is_nested", False):
            return Verdict("unverified", "nested tensors")
        configuration = self._schedule.count(args, kwargs)
        if configuration.calls < configuration.next_check:
            return configuration.verdict
        if hindrance := obstacle((*args, *kwargs.values())):
            return Verdict("unverified", hindrance)
        with isolated():
            try:
                call = self._signature.bind(args, kwargs)
                if (depth := self._schedule.depth(configuration, call)) is None:
                    return configuration.postpone()
                # Should anything below raise, the calls that follow are not slowed by raising again.
                # Other threads' calls get this verdict too, until the check ends.
                configuration.postpone(Verdict("unverified", "an earlier check did not finish"))
                readings = self._read(call)
            except Unverifiable as reason:
                return configuration.settle(Verdict("unverified", str(reason)))
            except BadOffsets as fault:
                configuration.checked()
                verdict = Verdict("wrong", f"offsets do not fit: {fault}\narguments: {call}")
                # Rows out of range can end the process, so they are reported before the call.
                return (lambda result: verdict) if isinstance(fault, BadCount) else verdict
        return lambda result: self._finish(configuration, depth, args, kwargs, call, readings, result)

    def _read(self, call: Arguments) -> list[Problem]:
        return (
            aten.read(self._name, call) if self._convention == "aten" else flash.read(self._convention, call)
        )

    def _finish(
        self,
        configuration: Configuration,
        depth: Depth,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Arguments,
        readings: list[Problem],
        result: Any,
    ) -> Verdict:
        self._checks += 1
        began = time.monotonic()
        with isolated():
            try:
                answers = readings[0].unpack(result)
                rows = _closest(readings, answers, self._checks, depth)
            except Unverifiable as reason:
                return configuration.postpone(Verdict("unverified", str(reason)))
            finally:
                self._schedule.seconds_spent += time.monotonic() - began
            configuration.checked()
            if rows[0].excess <= 1:
                return VERIFIED
            lines = [*describe(rows), f"arguments: {call}"]
            if self._save_to is not None and self._saved < _MOST_SAVED:
                self._saved += 1
                views = {"k": readings[0].k, "v": readings[0].v, **answers}
                wrong = [row for row in rows if row.excess > 1]
                try:
                    path = reproducer.save(
                        self._save_to, self._entry, args, kwargs, result, views, wrong, lines
                    )
                    lines.append(f"to repeat it: python {path}")
                except Exception as error:  # a full disk must not turn a wrong answer into an unverified one
                    lines.append(f"no reproducer was saved: {error!r}")
        return Verdict("wrong", "\n".join(lines))


def _closest(readings: list[Problem], answers: dict[str, Tensor], seed: int, depth: Depth) -> list[Row]:
    """The rows as judged by the first reading that they fit, or else by the one that they come closest to."""
    judged, unverifiable = [], None
    for reading in readings:
        try:
            judged.append(judge(reading, answers, seed, depth))
        except Unverifiable as reason:
            unverifiable = reason
            continue
        if judged[-1][0].excess <= 1:
            return judged[-1]
    if unverifiable is not None:
        raise unverifiable
    return min(judged, key=lambda rows: rows[0].excess)
