"""Whether `allowed_skips` covers the reason that a test was left out."""

import re
from collections.abc import Iterable

_BY_EXPRESSION = re.compile(r"(deselected by -[mk] )(.*)", re.DOTALL)


def is_allowed(reason: str, allowed_skips: Iterable[str]) -> bool:
    """A reason must contain an entry. A -m or -k expression may also name nothing that its entries do not."""
    entries = [entry for entry in allowed_skips if entry in reason]
    if not entries or not (match := _BY_EXPRESSION.fullmatch(reason)):
        return bool(entries)
    prefix, expression = match.groups()
    if any(entry in f"{prefix}not " for entry in entries):  # Such as "deselected", which allows any.
        return True
    mentioned = {name for entry in entries for name in _names(re.sub(r"^.*-[mk] ", "", entry))}
    # Each further alternative selects more tests, and so leaves fewer out.
    alternatives = [expression] if "(" in expression else re.split(r"\sor\s", expression)
    return any(_names(alternative) <= mentioned for alternative in alternatives)


def _names(expression: str) -> set[str]:
    return set(re.findall(r"[^\s()]+", expression)) - {"and", "or", "not"}
