"""What it takes to pass when answers are checked, for `attn-qa run --verify` and `verify: true` alike.

Whatever was not verified is a gap, and fails the run unless the user has accepted it by name.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from attn_qa.model.fields import Direction
from attn_qa.model.result import CallKind, Verification
from attn_qa.model.skips import is_allowed
from attn_qa.model.wording import some

NOTHING_VERIFIED = "no call was verified"
# These come from a call's moment or its values, so a verified call of the same kind can stand for it.
_PASSING_OBSTACLES = {
    "graph capture",
    "a profiler is recording",
    "tracing",
    "a tensor subclass or transform",
    "NaN or infinity in the input",
    "gradients too large for their dtype",
    "too many different configurations",
    "an earlier check did not finish",
    "no rows",
    "too little free memory",
    "dropout, and an output that forward did not make",
    "dropout, with too few rows or answers to judge",
}


class Gap(NamedTuple):
    reason: str
    calls: str = ""  # Their kind.

    def __str__(self) -> str:
        """What the user's words are matched against."""
        return f"{self.calls}: {self.reason}" if self.calls else self.reason


def wrong_answers(verification: Mapping[str, Verification]) -> Iterator[str]:
    """These cannot be accepted."""
    for kernel, found in verification.items():
        if found.wrong:
            yield f"{kernel} was wrong in {found.wrong} of the calls that were checked"


def unchecked(kinds: Iterable[CallKind], unwatched: Iterable[str]) -> Iterator[Gap]:
    """What no other call can make up for."""
    yield from map(Gap, unwatched)
    for kind in kinds:
        yield from (Gap(reason, kind.name) for reason in kind.unverified if reason not in _PASSING_OBSTACLES)


def unproven(kinds: Sequence[CallKind], required: Sequence[tuple[str, Direction | None]]) -> Iterator[Gap]:
    """Each kind needs a verified call. So do the run and each `required` kernel, in a call that counts."""
    verified: Counter[str] = Counter()
    for kind in kinds:
        verified[kind.name] += kind.verified
    for kind in kinds:
        if not verified[kind.name]:
            yield from (Gap(reason, kind.name) for reason in kind.unverified if reason in _PASSING_OBSTACLES)
    proven = [kind for kind in kinds if kind.counts and verified[kind.name]]
    if not proven:
        yield Gap(NOTHING_VERIFIED)
        return
    for kernel, direction in required:
        if not any(kind.kernel == kernel and direction in (None, kind.direction) for kind in proven):
            yield Gap(NOTHING_VERIFIED, " ".join(filter(None, [kernel, direction])))


def objections(gaps: Iterable[Gap], allowed: Sequence[str], accept: Callable[[str], str]) -> Iterator[str]:
    """One for each reason. `accept` says where the words go that would accept it."""
    calls: dict[str, set[str]] = defaultdict(set)
    for gap in gaps:
        if not is_allowed(str(gap), allowed):
            calls[gap.reason].add(gap.calls)
    for reason, kinds in calls.items():
        named = f", in {some(kinds, separator='; ')}" if any(kinds) else ""
        yield f"unverified: {reason}{named}. To accept that, {accept(reason)}"
