"""The fewest items that still cause a failure."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Fails = Callable[[Sequence[T]], bool]


def smallest_failing(items: Sequence[T], fails: Fails[T]) -> list[T]:
    """`items` together must fail, and none of them must pass. Between equals, earlier items win."""
    best = _irreducible([], list(items), fails)
    # A smaller cause would have to do without one of these.
    for left_out in list(best) if len(best) > 1 else ():
        rest = [item for item in items if item != left_out]
        if len(best) > 1 and fails(rest):
            best = min(best, smallest_failing(rest, fails), key=len)
    return best


def _irreducible(given: list[T], items: list[T], fails: Fails[T]) -> list[T]:
    """Junker's QuickXplain: `given` passes alone and fails with `items`. One cause takes log2(n) runs."""
    if len(items) == 1:
        return items
    first, second = items[: len(items) // 2], items[len(items) // 2 :]
    if fails(given + first):
        return _irreducible(given, first, fails)
    late = _irreducible(given + first, second, fails)
    return late if fails(given + late) else _irreducible(given + late, first, fails) + late
