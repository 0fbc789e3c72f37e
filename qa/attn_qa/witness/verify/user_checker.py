"""Check the calls of a user's kernel. Its reader can say what a call meant only once it has returned."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..reading.arguments import Arguments
from ..reading.errors import Misuse, Unverifiable
from ..reading.user_reader import UserReader
from .checker import Check, Checker, misused
from .checksums import ArgumentSums
from .isolation import isolated
from .kinds import kind_of
from .schedule import Configuration
from .verdict import Finish, Verdict


class UserChecker(Checker):
    def __init__(self, reader: UserReader, entry: str, save_to: str | None) -> None:
        super().__init__(entry, save_to, repeatable=False)
        self._reader = reader

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Finish | Verdict]:
        configuration = self._schedule.find(args, kwargs)
        if verdict := self._without_a_check(configuration, (*args, *kwargs.values())):
            return configuration.kind or "", verdict
        with isolated(), self._schedule.timed():
            sums = ArgumentSums((*args, *kwargs.values()))

        def finish(result: Any) -> tuple[str, Verdict]:
            with isolated():
                try:
                    call = self._reader.call(args, kwargs, result)
                except Unverifiable as reason:
                    return "", configuration.settle(Verdict("unverified", str(reason)))
                configuration.kind = kind_of(call, {})
                return configuration.kind, self._check(configuration, call, sums, result)

        return "", finish

    def _check(
        self, configuration: Configuration, call: Arguments, sums: ArgumentSums, result: Any
    ) -> Verdict:
        if (depth := self._schedule.depth(configuration, call)) is None:
            return configuration.postpone()
        try:
            problem = self._reader.read(call)
        except Unverifiable as reason:
            return configuration.settle(Verdict("unverified", str(reason)))
        except Misuse as fault:
            configuration.checked()
            return misused(fault, call)
        is_backward = call["dout"] is not None
        inputs = ["q", "dout", "out", "lse"] if is_backward else ["q"]
        if call["seqused_k"] is None or is_backward:  # A kernel may append to a cache.
            inputs += ["k", "v"]
        written = [name for name in inputs if sums.has_changed(call[name])]
        answers = [call[name] for name in (("dq", "dk", "dv") if is_backward else ("out", "lse"))]
        if {_memory(call[name]) for name in written} & {_memory(x) for x in answers if x is not None}:
            return configuration.postpone(Verdict("unverified", "an output that overwrites an input"))
        return self._finish(configuration, Check((), {}, call, problem, lambda: written, depth), result)


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage().data_ptr())
