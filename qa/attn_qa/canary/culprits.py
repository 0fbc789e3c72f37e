"""From a suite that fails on the newest packages to the release that broke it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from attn_qa.canary.search import smallest_failing
from attn_qa.canary.trials import Trials
from attn_qa.envs.build.upgrades import Upgrades, versions_in
from attn_qa.envs.lock.lockfile import Lock
from attn_qa.model.result import Result

Unit = tuple[str, ...]
"""Packages that move as one: a declared group, or a package alone."""


@dataclass(frozen=True)
class FirstBad:
    package: str
    version: str
    last_good: str
    with_it: dict[str, str]
    """All else that differed from the lock in that run."""
    passed_over: tuple[str, ...]
    """Versions before it that the other packages' requirements rule out."""
    result: Result


def changes(before: Lock, after: Lock) -> dict[str, str]:
    locked = versions_in(before)
    return {name: version for name, version in versions_in(after).items() if locked.get(name) != version}


class CulpritSearch:
    """The lock must pass, and `newest` must fail."""

    def __init__(
        self, upgrades: Upgrades, trials: Trials, newest: Lock, groups: Sequence[Sequence[str]]
    ) -> None:
        self._upgrades, self._trials, self._newest = upgrades, trials, newest
        self._locked = versions_in(upgrades.locked)
        # A package that is new to the environment comes and goes with whatever needs it.
        moves = changes(upgrades.locked, newest)
        self._targets = {name: version for name, version in moves.items() if name in self._locked}
        self._units = _units(list(self._targets), groups)

    def culprits(self) -> list[Unit]:
        """The smallest set of upgrades that breaks the suite."""
        return smallest_failing(sorted(self._units, key=self._reach), self._fails) if self._units else []

    def first_bad(self, unit: Unit, culprits: Sequence[Unit]) -> FirstBad:
        """Scan upwards with the other culprits in place. No bisection: a later release may work again."""
        others = self._versions([other for other in culprits if other != unit])
        package = self._leader(unit, others)
        followers = [name for name in unit if name != package]
        good, passed_over = self._locked[package], []
        for version in self._upgrades.releases(package, good, self._targets[package]):
            if version == self._targets[package]:
                lock: Lock | None = self._lock(culprits)
            else:
                lock = self._upgrades.moved(others | {package: version}, free=followers)
            if lock is None:
                passed_over.append(version)
            elif self._trials.passes(lock, f"{package} {version}"):
                good = version
            else:
                break
        assert lock is not None
        with_it = changes(self._upgrades.locked, lock)
        with_it.pop(package, None)
        return FirstBad(
            package, version, good, with_it, tuple(passed_over), self._trials.result(lock, package)
        )

    def _leader(self, unit: Unit, others: Mapping[str, str]) -> str:
        """The member of a group whose old version saves the suite, while the rest move as far as they can."""
        for name in unit if len(unit) > 1 else ():
            lock = self._upgrades.moved({**others, name: self._locked[name]}, free=unit)
            if lock and self._trials.passes(lock, f"{name} held back, and the rest of its group moved"):
                return name
        return unit[0]

    def _reach(self, unit: Unit) -> tuple[int, bool]:
        """An upgrade drags others along. Blame what drags fewest, then what was asked for by name."""
        dragged = changes(self._upgrades.locked, self._lock([unit]))
        return len(dragged), self._upgrades.asked_for.isdisjoint(unit)

    def _fails(self, units: Sequence[Unit]) -> bool:
        names = [name for unit in units for name in unit]
        what = ", ".join(names) if len(names) < 6 else f"{len(names)} of the upgrades"
        return not self._trials.passes(self._lock(units), what)

    def _lock(self, units: Sequence[Unit]) -> Lock:
        """With `units` upgraded, and the whole of any group that they drag a member of."""
        if len(units) == len(self._units):
            return self._newest
        # The newest environment meets any such request, so one always exists.
        lock = self._upgrades.moved(self._versions(units)) or self._newest
        moved = changes(self._upgrades.locked, lock).keys()
        split = [unit for unit in self._units if len(unit) > 1 and unit not in units and moved & set(unit)]
        return self._lock([*units, *split]) if split else lock

    def _versions(self, units: Sequence[Unit]) -> dict[str, str]:
        return {name: self._targets[name] for unit in units for name in unit}


def _units(moving: Sequence[str], groups: Sequence[Sequence[str]]) -> list[Unit]:
    units: list[Unit] = []
    for group in [*groups, *([name] for name in moving)]:
        members = [name for name in group if name in moving]
        overlapping = [unit for unit in units if not set(unit).isdisjoint(members)]
        if members:
            merged = tuple(dict.fromkeys([*(name for unit in overlapping for name in unit), *members]))
            units = [*(unit for unit in units if unit not in overlapping), merged]
    return units
