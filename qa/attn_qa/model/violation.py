"""A broken rule of the matrix, and how to say what would be accepted."""

import difflib
from collections.abc import Iterable

Location = tuple[str | int, ...]
Violation = tuple[Location, str]

_LISTED_CHOICES = 25


def choices(found: object, accepted: Iterable[str]) -> str:
    """Say what would be accepted in place of `found`, with the nearest spelling."""
    by_lower_case = {name.lower(): name for name in accepted}
    names = list(by_lower_case.values())
    listed = ", ".join(names[:_LISTED_CHOICES]) + (", ..." if len(names) > _LISTED_CHOICES else "")
    nearest = difflib.get_close_matches(str(found).lower(), by_lower_case, n=1)
    guess = f" (did you mean {by_lower_case[nearest[0]]}?)" if nearest else ""
    return f"expected one of: {listed or 'nothing, as none is defined'}{guess}"
