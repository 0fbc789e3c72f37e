"""How a reason lists names."""

from collections.abc import Iterable

_NAMED = 3


def some(names: Iterable[str], separator: str = ", ") -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else ""
    return separator.join(ordered[:_NAMED]) + rest
