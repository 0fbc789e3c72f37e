"""Check the calls of a user's kernel. Its reader can say what a call meant only once it has returned."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reading.arguments import Arguments
from ..reading.errors import Misuse, Unverifiable
from ..reading.problem import Problem, read_answers
from ..reading.user_reader import UserReader
from .checker import CAPTURING, Call, Checker, Reading, misused
from .checksums import ArgumentSums
from .isolation import is_capturing, isolated, obstacle
from .kinds import kind_of
from .schedule import Work, without_lengths
from .session import Session
from .verdict import Finish, Occasion, Verdict

_CACHE = " (give seqlens_kv if it is a cache that the kernel appends to)"


class UserChecker(Checker):
    """The reader is asked about every call, since an option may hide in any object."""

    def __init__(self, reader: UserReader, entry: str, direction: str, session: Session) -> None:
        super().__init__(entry, direction, session, can_save=False)
        self._reader = reader
        # By the kernel's own arguments, whatever their sizes: the last kind, and whether one was judged.
        self._kinds: dict[object, str] = {}
        self._guarded: set[object] = set()

    def begin(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        occasion: Occasion,
        again: Callable[[], Any] | None,
    ) -> tuple[str, Finish | Verdict]:
        values = (*args, *kwargs.values())
        alike = *kwargs, without_lengths(values)
        if hindrance := CAPTURING.detail if is_capturing() else obstacle(values):
            return self._kinds.get(alike, ""), Verdict("unverified", hindrance)
        # Whether it will be checked is not yet known, so only the first calls have their inputs guarded.
        size = alike, max((x.numel() for x in values if isinstance(x, Tensor)), default=0).bit_length()
        sums = None
        if size not in self._guarded or self._session.current_test():
            with isolated():
                sums = ArgumentSums(values)

        def finish(result: Any) -> tuple[str, Verdict]:
            with isolated():
                try:
                    arguments = self._reader.call(args, kwargs, result)
                except Unverifiable as reason:
                    self._guarded.add(size)
                    return "", Verdict("unverified", str(reason))
                call = self._call(arguments, occasion)
            configuration = call.configuration
            kind = self._kinds[alike] = configuration.kind
            if again is not None and not _has_peers():
                call.again = lambda: self._reader.call(args, kwargs, again())
                call.buffers = values
            if configuration.checks or configuration.is_settled:
                self._guarded.add(size)
            if configuration.is_settled:
                return kind, configuration.verdict
            if (work := self._schedule.due(configuration)) is None:
                return self._scan(call, None)

            def written() -> list[str]:
                return self._written(arguments, sums.changed() if sums else [], args, kwargs, result)

            return kind, self._check(call, written, work)

        return "", finish

    def _call(self, arguments: Arguments, occasion: Occasion) -> Call:
        given = arguments.given()
        key, known = self._schedule.find(tuple(given.values()), given)
        configuration = known or self._schedule.add(key, kind_of(arguments, {}), arguments)
        return Call(configuration, (), given, tuple(given.values()), occasion)

    def _check(self, call: Call, find_written: Callable[[], list[str]], work: Work) -> Verdict:
        arguments = self._bind(call.args, call.kwargs)
        with isolated(), self._session.timed(work, after=arguments["q"].device):
            try:
                problem, written = self._read(arguments), find_written()
            except Unverifiable as reason:
                return call.configuration.settle(Verdict("unverified", str(reason)))
            except Misuse as fault:
                call.configuration.checked()
                return misused(fault, arguments)
        return self._examine(call, Reading(arguments, problem, lambda: written), None, work)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(kwargs, {})

    def _read(self, arguments: Arguments) -> Problem:
        return self._reader.read(arguments)

    def _answers_in(self, problem: Problem, result: Any) -> dict[str, Tensor]:
        return read_answers(self._read(result), None)

    def _written(
        self,
        call: Arguments,
        changed: list[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> list[str]:
        """Inputs that come from a changed argument. A reader that copies is asked again, with NaN there."""
        if not changed:
            return []

        def marked(x: Any) -> Any:
            return torch.full_like(x, math.nan) if any(x is each for each in changed) else x

        is_backward = call["dout"] is not None
        inputs = ["q", "dout", "out", "lse"] if is_backward else ["q"]
        if call["seqused_k"] is None or is_backward:
            inputs += ["k", "v"]
        answers = {_memory(call[name]) for name in (("dq", "dk", "dv") if is_backward else ("out", "lse"))}
        own = {_memory(x) for x in (*args, *kwargs.values())}
        if all(_memory(call[name]) in own for name in inputs):  # No copy was made.
            written = [name for name in inputs if any(_starts_inside(call[name], x) for x in changed)]
        else:
            again = self._reader.call(
                tuple(map(marked, args)), {key: marked(x) for key, x in kwargs.items()}, result
            )
            written = [name for name in inputs if again[name].isnan().all() and not call[name].isnan().all()]
        if any(_memory(call[name]) in answers for name in written):
            raise Unverifiable("an output that overwrites an input")
        return [name + _CACHE * (name == "v" and not is_backward) for name in written]


def _has_peers() -> bool:
    """The kernel may then hold a collective, which one rank cannot run again by itself."""
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _starts_inside(view: Tensor, argument: Tensor) -> bool:
    """Slices of one buffer that are arguments of their own start elsewhere."""
    if argument.is_contiguous():
        return bool(0 <= view.data_ptr() - argument.data_ptr() < argument.nbytes)
    return bool(view.data_ptr() == argument.data_ptr())


def _memory(x: Any) -> int | None:
    return int(x.untyped_storage().data_ptr()) if isinstance(x, Tensor) else None
