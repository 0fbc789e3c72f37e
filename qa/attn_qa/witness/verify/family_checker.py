"""Check the calls of a built-in family, which can be read before the kernel runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..reading.arguments import Arguments
from ..reading.errors import BadOffsets, Misuse, Unverifiable
from ..reading.problem import INPUTS, Problem
from ..reading.reader import Reader
from .checker import CAPTURING, Call, Checker, Reading, misused
from .checksums import Checksums
from .isolation import is_capturing, isolated, obstacle
from .kinds import kind_of
from .replays import join_graph
from .schedule import Configuration, Work
from .session import Session
from .verdict import Finish, Occasion, Verdict


class FamilyChecker(Checker):
    def __init__(self, reader: Reader, entry: str, direction: str, session: Session) -> None:
        super().__init__(entry, direction, session, can_save=reader.family.gather is None)
        self._reader, self._gathers = reader, reader.family.gather is not None

    def begin(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        occasion: Occasion,
        again: Callable[[], Any] | None,
    ) -> tuple[str, Finish | Verdict]:
        try:
            if self._gathers:
                args, kwargs = self._reader.gather(args, kwargs)
            if getattr(args[0] if args else kwargs.get("q"), "is_nested", False):
                raise Unverifiable("nested tensors")
            values = args + tuple(kwargs.values()) if kwargs else args
            key, configuration = self._schedule.find(values, kwargs)
            if configuration is None:
                with isolated():
                    arguments = self._bind(args, kwargs)
                    configuration = self._schedule.add(
                        key, kind_of(arguments, self._reader.family.words), arguments
                    )
        except Unverifiable as reason:
            return "", Verdict("unverified", str(reason))
        kind, call = configuration.kind, Call(configuration, args, kwargs, values, occasion, again)
        if configuration.is_settled:
            return kind, configuration.verdict
        if occasion.graph is not None:
            return kind, partial(self._join_graph, call)
        if is_capturing():
            return kind, CAPTURING
        if hindrance := obstacle(values):
            return kind, Verdict("unverified", hindrance)
        if (work := self._schedule.due(configuration)) is None:
            return kind, partial(self._scan, call)
        step = self._prepare(call, work)
        return kind, step if isinstance(step, Verdict) else partial(_with_kind, kind, step)

    def _join_graph(self, call: Call, result: Any) -> tuple[str, Verdict]:
        return call.configuration.kind, join_graph(self._session, call, result, self._judge_replay)

    def _prepare(self, call: Call, work: Work) -> Callable[[Any], Verdict] | Verdict:
        configuration = call.configuration
        # Should anything below raise, the calls that follow are not slowed by raising again.
        # Other threads' calls get this verdict too, until the check ends.
        configuration.postpone(Verdict("unverified", "an earlier check did not finish"))
        with isolated():
            arguments = self._bind(call.args, call.kwargs)
            with self._session.timed(work, after=arguments["q"].device):
                try:
                    problem = self._read(arguments)
                    if _writes_over_an_input(arguments, problem):
                        return configuration.postpone(
                            Verdict("unverified", "an output that overwrites an input")
                        )
                    reading = Reading(
                        arguments, problem, Checksums(problem).changed if work.is_free else list
                    )
                except Unverifiable as reason:
                    return configuration.settle(Verdict("unverified", str(reason)))
                except Misuse as fault:
                    configuration.checked()
                    verdict = misused(fault, arguments)
                    # Rows out of range can end the process, so they are reported before the call.
                    return verdict if isinstance(fault, BadOffsets) else lambda result: verdict
        return lambda result: self._examine(call, reading, result, work)

    def _judge_replay(
        self, configuration: Configuration, occasion: Occasion, snapshot: Any, work: Work
    ) -> Verdict:
        args, kwargs, result = snapshot
        arguments = self._bind(args, kwargs)
        try:
            problem = self._read(arguments)
        except Unverifiable as reason:
            return Verdict("unverified", str(reason))
        except Misuse as fault:
            return misused(fault, arguments)
        if _writes_over_an_input(arguments, problem):
            return Verdict("unverified", "an output that overwrites an input")
        call = Call(configuration, args, kwargs, (*args, *kwargs.values()), occasion)
        return self._examine(call, Reading(arguments, problem), result, work)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._reader.bind(args, kwargs)

    def _read(self, arguments: Arguments) -> Problem:
        return self._reader.read_in_part(arguments)


def _with_kind(kind: str, step: Callable[[Any], Verdict], result: Any) -> tuple[str, Verdict]:
    return kind, step(result)


def _writes_over_an_input(call: Arguments, problem: Problem) -> bool:
    """At the caller's wish, as with `out=q`."""
    buffers = [call[name] for name in (("out",) if problem.dout is None else ("dq", "dk", "dv"))]
    inputs = [getattr(problem, name) for name in INPUTS]
    return bool(_addresses(buffers) & _addresses(inputs))


def _addresses(tensors: list[Tensor | None]) -> set[int]:
    return {x.data_ptr() for x in tensors if x is not None and x.numel()}
