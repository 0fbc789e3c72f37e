"""Which calls of one entry point are checked."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..reading.arguments import Arguments, identity
from .sample import Depth
from .verdict import REPEAT, Verdict

CHECKS = 3  # of each configuration
# Where lengths never repeat, each call is a new configuration. So those that differ only in lengths share
# one thorough check for each power of two in size, and these brief ones:
FIRST_CHECKS, FURTHER_CHECKS = 8, 2
# Beyond those, each entry point is checked as long as that has taken little time:
_FREE_SECONDS, _SHARE_OF_TIME = 0.2, 0.005
_MOST_REMEMBERED = 4096
OVER_BUDGET = Verdict("unverified", "too many different configurations")


class Configuration:
    """Calls with the same shapes, strides, dtypes and options."""

    __slots__ = ("calls", "checks", "kind", "next_check", "verdict")

    def __init__(self) -> None:
        self.calls = self.checks = 0
        self.kind: str | None = None
        self.next_check: float = 0
        self.verdict = OVER_BUDGET  # of the calls that are not checked

    def checked(self) -> None:
        self.checks += 1
        self.verdict = REPEAT
        self.next_check = 0 if self.checks < CHECKS else float("inf")

    def settle(self, verdict: Verdict) -> Verdict:
        self.verdict, self.next_check = verdict, float("inf")
        return verdict

    def postpone(self, verdict: Verdict | None = None) -> Verdict:
        """Try again ever more rarely, as when a loss scale overflows in the first steps."""
        if verdict is not None and not self.checks:
            self.verdict = verdict
        self.next_check = 2 * self.calls
        return verdict or self.verdict


class Schedule:
    def __init__(self) -> None:
        self._test: str | None = None
        self._configurations: dict[object, Configuration] = {}
        self._granted: Counter[object] = Counter()
        self._began = time.monotonic()
        self._seconds_spent = 0.0
        self.judged_kinds: set[str | None] = set()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Configuration:
        """All that most calls cost."""
        # Each test brings values of its own.
        if (test := os.environ.get("PYTEST_CURRENT_TEST")) != self._test:
            self._test, self._configurations, self._granted = test, {}, Counter()
        key = (*kwargs, *map(identity, args), *map(identity, kwargs.values()))
        configuration = self._configurations.get(key)
        if configuration is None:
            if len(self._configurations) >= _MOST_REMEMBERED:
                self._configurations = {}
            configuration = self._configurations[key] = Configuration()
        return configuration

    def depth(self, configuration: Configuration, call: Arguments) -> Depth | None:
        """How closely to check a call that is due, if at all."""
        q, k = call["q"], call["k"]
        alike = (q.shape[-1], q.is_cuda, *[(name, without_lengths(x)) for name, x in call.given().items()])
        if self._grant((alike, max(q.numel(), k.numel()).bit_length()), 1):
            return Depth.THOROUGH
        allowance = ("further", FURTHER_CHECKS) if configuration.checks else ("first", FIRST_CHECKS)
        seconds = _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)
        if self._grant((alike, allowance), allowance[1]) or self._seconds_spent < seconds:
            return Depth.BRIEF
        # The run cannot pass until each kind has had a check, so no allowance holds that one back.
        return None if configuration.kind in self.judged_kinds else Depth.BRIEF

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds_spent += time.monotonic() - began

    def _grant(self, key: object, allowed: int) -> bool:
        self._granted[key] += 1
        return self._granted[key] <= allowed


def without_lengths(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.dtype, x.dim()
    if isinstance(x, str):
        return x
    if type(x) is tuple:
        return tuple(map(without_lengths, x))
    return (x > 0) - (x < 0) if isinstance(x, int | float) else type(x)
