"""The fewest items that still cause a failure."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Fails = Callable[[Sequence[T]], bool]


def smallest_failing(items: Sequence[T], fails: Fails[T]) -> list[T]:
    """`items` together must fail, and none of them must pass. Between equals, earlier items win."""
    best = _irreducible(items, fails)
    # A smaller cause would have to do without one of these.
    for left_out in list(best) if len(best) > 1 else ():
        rest = [item for item in items if item != left_out]
        if len(best) > 1 and fails(rest):
            best = min(best, smallest_failing(rest, fails), key=len)
    return best


def _irreducible(items: Sequence[T], fails: Fails[T]) -> list[T]:
    """The last item of the shortest failing prefix is needed. Finding each takes log2(n) runs."""
    needed: list[T] = []
    while items and not (needed and fails(needed)):
        last = bisect_left([[*items[:size], *needed] for size in range(1, len(items))], True, key=fails)
        needed.insert(0, items[last])
        items = items[:last]
    return needed
