"""Check the calls of a user's kernel. Its reader can say what a call meant only once it has returned."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reading.arguments import Arguments
from ..reading.errors import Misuse, Unverifiable
from ..reading.user_reader import UserReader
from .checker import Check, Checker, misused
from .checksums import ArgumentSums
from .isolation import is_capturing, isolated, obstacle
from .kinds import kind_of
from .schedule import Configuration, Schedule, without_lengths
from .verdict import Finish, Verdict

_CACHE = " (give seqlens_kv if it is a cache that the kernel appends to)"


class UserChecker(Checker):
    """The reader is asked about every call, since an option may hide in any object."""

    def __init__(self, reader: UserReader, entry: str, save_to: str | None) -> None:
        super().__init__(entry, save_to, repeatable=False)
        self._reader = reader
        self._first_calls = Schedule()  # By the kernel's own arguments. These have their inputs guarded.
        self._kinds: dict[object, str] = {}  # The last that arguments like these had, whatever their sizes.

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Finish | Verdict]:
        values = (*args, *kwargs.values())
        alike = *kwargs, without_lengths(values)
        if hindrance := "graph capture" if is_capturing() else obstacle(values):
            return self._kinds.get(alike, ""), Verdict("unverified", hindrance)
        own = self._first_calls.find(args, kwargs)
        with isolated():
            sums = ArgumentSums(values if own.calls >= own.next_check else ())

        def finish(result: Any) -> tuple[str, Verdict]:
            def written(call: Arguments) -> list[str]:
                return self._written(call, sums.changed(), args, kwargs, result)

            with isolated():
                try:
                    call = self._reader.call(args, kwargs, result)
                except Unverifiable as reason:
                    own.next_check = math.inf
                    return "", Verdict("unverified", str(reason))
                configuration = self._schedule.find((), call.given())
                kind = self._kinds[alike] = configuration.kind = configuration.kind or kind_of(call, {})
                verdict = self._without_a_check(configuration, ()) or self._check(
                    configuration, call, written, result
                )
            own.calls, own.next_check = configuration.calls + 1, configuration.next_check
            return kind, verdict

        return "", finish

    def _check(
        self,
        configuration: Configuration,
        call: Arguments,
        find_written: Callable[[Arguments], list[str]],
        result: Any,
    ) -> Verdict:
        if (depth := self._schedule.depth(configuration, call)) is None:
            return configuration.postpone()
        try:
            problem = self._reader.read(call)
            written = find_written(call)
        except Unverifiable as reason:
            return configuration.settle(Verdict("unverified", str(reason)))
        except Misuse as fault:
            configuration.checked()
            return misused(fault, call)
        return self._finish(configuration, Check((), {}, call, problem, lambda: written, depth), result)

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


def _starts_inside(view: Tensor, argument: Tensor) -> bool:
    """Slices of one buffer that are arguments of their own start elsewhere."""
    if argument.is_contiguous():
        return bool(0 <= view.data_ptr() - argument.data_ptr() < argument.nbytes)
    return bool(view.data_ptr() == argument.data_ptr())


def _memory(x: Any) -> int | None:
    return int(x.untyped_storage().data_ptr()) if isinstance(x, Tensor) else None
