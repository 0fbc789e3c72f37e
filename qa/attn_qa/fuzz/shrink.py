"""Make a failing case plainer and smaller, for as long as it goes on failing."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from attn_qa.fuzz.fit import fit
from attn_qa.fuzz.traits import Changes, traits
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.fuzzing.subject import Subject

_TILE = 128


class Calls(NamedTuple):
    """A case, and those that the same process must run before it."""

    case: Case
    earlier: tuple[Case, ...] = ()

    @property
    def differences(self) -> list[str]:
        """The fields in which an earlier case differs. A tensor's strides count as one."""
        own, others = flattened(self.case), [*map(flattened, self.earlier)]
        return [name for name in own if any(other[name] != own[name] for other in others)]

    def changed(self, changes: Changes, subject: Subject) -> "Calls":
        """An earlier case changes in the fields that it shares, and so keeps its difference."""

        def alike(earlier: Case) -> Case:
            shared = {
                name: x for name, x in changes.items() if getattr(earlier, name) == getattr(self.case, name)
            }
            if "strides" in changes:
                dropped = self.case.strides.items() - changes["strides"].items()
                shared["strides"] = dict(earlier.strides.items() - dropped)
            return fit(earlier.but(**shared), subject)

        return Calls(fit(self.case.but(**changes), subject), tuple(map(alike, self.earlier)))


StillFails = Callable[[Calls], bool]


def flattened(case: Case) -> dict[str, object]:
    fields = {name: value for name, value in vars(case).items() if name != "strides"}
    return fields | {f"{name}'s strides": case.strides.get(name) for name in ("q", "k", "v", "dout", "mask")}


def plainest(calls: Calls, subject: Subject, still_fails: StillFails, given: Collection[str] = ()) -> Calls:
    """With only the traits that the fault needs, of which some may be `given`.

    It starts with none and puts them back until the case fails, so the last one is needed. Few attempts
    fail that way, and those are the dear ones: a crash costs a process.
    """
    needed = set(given)
    doubtful = [name for name in traits(calls.case) if name not in needed]
    while doubtful:
        tried: list[Calls] = []
        for count in range(len(doubtful)):
            other = _with_only(calls, needed.union(doubtful[:count]), subject)
            if other not in tried and (other == calls or (_keeps_a_difference(other) and still_fails(other))):
                calls = other
                break
            tried.append(other)
        else:
            count = len(doubtful)
        if not count:
            break
        needed.add(doubtful[count - 1])
        doubtful = doubtful[: count - 1]
    return calls


def _with_only(calls: Calls, kept: Collection[str], subject: Subject) -> Calls:
    for name in traits(calls.case):
        if name not in kept and (changes := traits(calls.case).get(name)):
            calls = calls.changed(changes, subject)
    return calls


def _keeps_a_difference(calls: Calls) -> bool:
    """A change must not make an earlier call the same as the case."""
    return calls.case not in calls.earlier


def tiny(calls: Calls, subject: Subject, still_fails: StillFails) -> Calls:
    """One bold attempt, which mostly succeeds."""
    case = calls.case
    lengths = {side: tuple(min(n, 8) for n in getattr(case, side)) for side in ("queries", "keys")}
    changes = {"batch": min(case.batch, 2), "kv_heads": 1, "heads": min(case.group, 2), **lengths}
    return _if_it_fails(calls, changes, subject, still_fails)


def smallest(calls: Calls, subject: Subject, still_fails: StillFails) -> Calls:
    calls = tiny(calls, subject, still_fails)
    for reduction in (_strides, _batch, _heads, _lengths, _others):
        while True:
            attempts = (_if_it_fails(calls, each, subject, still_fails) for each in reduction(calls.case))
            if (smaller := next((each for each in attempts if each != calls), None)) is None:
                break
            calls = smaller
    return calls


def _if_it_fails(calls: Calls, changes: Changes, subject: Subject, still_fails: StillFails) -> Calls:
    other = calls.changed(changes, subject)
    is_plainer = other != calls and traits(other.case).keys() <= traits(calls.case).keys()
    return other if is_plainer and _keeps_a_difference(other) and still_fails(other) else calls


def _strides(case: Case) -> Iterator[Changes]:
    for name in case.strides if len(case.strides) > 1 else ():
        yield {"strides": {each: how for each, how in case.strides.items() if each != name}}


def _batch(case: Case) -> Iterator[Changes]:
    for batch in sorted({1, 2, case.batch // 2}):
        if 0 < batch < case.batch:
            yield {"batch": batch}
    count = max(len(case.queries), len(case.keys))
    if 1 < count == case.batch:
        queries, keys = ((side * count)[:count] for side in (case.queries, case.keys))
        for i in range(count):
            yield {
                "batch": count - 1,
                "queries": queries[:i] + queries[i + 1 :],
                "keys": keys[:i] + keys[i + 1 :],
            }


def _heads(case: Case) -> Iterator[Changes]:
    for kv_heads in sorted({1, case.kv_heads // 2}):
        if 0 < kv_heads < case.kv_heads:
            yield {"kv_heads": kv_heads, "heads": kv_heads * case.group}
    if case.group > 2:
        yield {"heads": case.kv_heads * 2}


def _lengths(case: Case) -> Iterator[Changes]:
    """A fault mostly depends on where in a tile a sequence ends, so the first steps keep that."""
    steps: tuple[Callable[[int], int], ...] = (
        lambda length: min(length, 8),
        lambda length: (length - 1) % _TILE + 1,
        lambda length: length - length // (2 * _TILE) * _TILE,
        lambda length: length if length <= 8 else length // 2,
    )
    for step in steps:
        shorter = {side: tuple(n and step(n) for n in getattr(case, side)) for side in ("queries", "keys")}
        changed = {side: lengths for side, lengths in shorter.items() if lengths != getattr(case, side)}
        if len(changed) == 2:
            yield changed
        yield from ({side: lengths} for side, lengths in changed.items())


def _others(case: Case) -> Iterator[Changes]:
    if case.dim == case.value_dim == 128:
        yield {"dim": 64, "value_dim": 64}
    if case.layout == "paged":
        yield {"layout": "cache"}
    if case.spare > 1:
        yield {"spare": 1}
    if case.mask and not case.mask_axes.startswith(("q", "k")):
        yield {"mask_axes": case.mask_axes[1:]}
