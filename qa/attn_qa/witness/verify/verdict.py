"""What becomes of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Verdict(NamedTuple):
    status: str  # "verified", "in part", "repeat", "unverified" or "wrong"
    detail: str = ""


Finish = Callable[[Any], tuple[str, Verdict]]
"""From the kernel's result, the call's kind and its verdict."""

VERIFIED = Verdict("verified")
IN_PART = Verdict("in part")
REPEAT = Verdict("repeat")


class Occasion(Protocol):
    """One call, as the witness knows it. It may be kept for long, so it holds no tensor."""

    checks: str  # Those that it has had, among "finite", "identities" and "rows".
    number: int  # Among its kernel's calls in that direction.
    graph: Any  # The CUDA graph that it joins, if any.

    def remember_place(self) -> None:
        """While the caller is still on the stack."""

    def is_like(self, other: Any) -> bool:
        """Whether all that would be told of it is the same, but its number."""

    def numbered(self, number: int) -> Occasion:
        """Another call like it."""

    def revise(self, kind: str, old: Verdict, new: Verdict, checks: str = "", replay: int = 0) -> None:
        """There is more to say of a call that has been counted. `checks` are those that it has had since."""
