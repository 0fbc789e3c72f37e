"""Check the answers of real kernel calls. docs/reference/verify-method.md gives the method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..families.family import Family
from ..reading.reader import Reader
from ..reading.user_reader import UserReader
from .budget import Budget
from .family_checker import FamilyChecker
from .session import Session
from .user_checker import UserChecker
from .verdict import Finish, Occasion, Verdict

__all__ = ["Budget", "Finish", "Session", "Verdict", "watch"]

Begin = Callable[
    [tuple[Any, ...], dict[str, Any], Occasion, Callable[[], Any] | None], tuple[str, Finish | Verdict]
]
"""Called before a kernel, with its arguments and, if it can be run again, a way to do that.

It gives the call's kind, and its verdict or what takes the kernel's result.
"""


def watch(
    way: Family | UserReader | None, entry: str, direction: str, function: Any, session: Session
) -> Begin:
    if isinstance(way, UserReader):
        return UserChecker(way, entry, direction, session).begin
    if way is not None:
        return FamilyChecker(Reader(way, entry, function), entry, direction, session).begin
    return lambda *call: ("", Verdict("unverified", "a kernel with unknown arguments"))
