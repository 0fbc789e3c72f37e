"""Check sampled rows of real kernel calls against float64. docs/verify.md gives the method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..families.family import Family
from ..reading.reader import Reader
from ..reading.user_reader import UserReader
from .checker import FamilyChecker
from .user_checker import UserChecker
from .verdict import Finish, Verdict

__all__ = ["Finish", "Verdict", "watch"]

Begin = Callable[[tuple[Any, ...], dict[str, Any]], tuple[str, Finish | Verdict]]
"""Called before a kernel. It gives the call's kind, and its verdict or what takes the kernel's result."""


def watch(way: Family | UserReader | None, entry: str, function: Any, save_to: str | None) -> Begin:
    """Reproducers hold the user's tensors, so they are written only if `save_to` names a folder."""
    if isinstance(way, UserReader):
        return UserChecker(way, entry, save_to).begin
    if way is not None:
        return FamilyChecker(Reader(way, entry, function), entry, save_to).begin
    return lambda args, kwargs: ("", Verdict("unverified", "a kernel with unknown arguments"))
