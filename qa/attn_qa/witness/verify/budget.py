"""The share of a process's time that checks beyond the first may take."""

from __future__ import annotations

import random
from collections.abc import Callable
from time import time

_OPENING_SECONDS = 0.2  # For new configurations and the first layers, however short the run.
_OVERDRAFT_SECONDS = 0.05  # For each doubling of a series' calls. Later time pays for it.
_LONGEST_SAVED = 30.0  # seconds whose share may be spent at once, as after a long pause


class Budget:
    """Time is granted once a second, by the clock, and spent on a run of calls that starts at a random one.

    So ranks that wait for each other mostly check at the same time, and no layer is favoured.
    """

    def __init__(self, percent: float, seed: int, clock: Callable[[], float] = time) -> None:
        self._share, self._seed, self._clock = percent / 100, seed, clock
        self._granted_at = clock()
        self._second = int(self._granted_at)
        self._credit = self._spent = self._scans_unpaid = self._first_unpaid = 0.0
        self._calls = self._calls_at_grant = self._first_call = 0

    def spend(self, seconds: float) -> None:
        if self.is_opening:
            self._first_unpaid += seconds
        else:
            self._credit -= seconds
        self._spent += seconds

    def spend_on_first_checks(self, seconds: float) -> None:
        """They are made whatever they take. The checks at random calls wait until that has been paid."""
        self._first_unpaid += seconds

    def spend_on_scans(self, seconds: float) -> None:
        self._scans_unpaid += seconds

    def admits_a_call(self) -> bool:
        """It is asked once about every call."""
        self._calls += 1
        if int(now := self._clock()) != self._second:
            self._grant(now)
        return self._credit > self._first_unpaid and self._calls >= self._first_call

    @property
    def is_opening(self) -> bool:
        return self._share > 0 and self._spent < _OPENING_SECONDS

    def may_overdraw(self, calls: int) -> bool:
        """For a check at a growing interval. The early ones cannot use up what the late ones need."""
        return self._share > 0 and self._credit > -_OVERDRAFT_SECONDS * calls.bit_length()

    def _grant(self, now: float) -> None:
        granted = self._share * max(0.0, now - self._granted_at)
        # Every call is scanned whatever that takes, but the scans leave at least half to the other checks.
        granted -= min(self._scans_unpaid, granted / 2)
        paid = min(self._first_unpaid, max(0.0, self._credit + granted))
        self._first_unpaid -= paid
        self._credit = min(self._credit + granted - paid, self._share * _LONGEST_SAVED)
        if self._calls > self._first_call:
            period = 1 << (self._calls - self._calls_at_grant - 1).bit_length()
            place = random.Random(self._seed + int(now)).randrange(period)
            self._first_call = self._calls + (place - self._calls) % period
        self._granted_at, self._second, self._calls_at_grant = now, int(now), self._calls
        self._scans_unpaid = 0.0
