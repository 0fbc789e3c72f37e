"""What becomes of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    status: str  # "verified", "repeat", "unverified" or "wrong"
    detail: str = ""


Finish = Callable[[Any], tuple[str, Verdict]]
"""From the kernel's result, the call's kind and its verdict."""

VERIFIED = Verdict("verified")
REPEAT = Verdict("repeat")
