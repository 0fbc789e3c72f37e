"""What becomes of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    status: str  # "verified", "repeat", "unverified" or "wrong"
    detail: str = ""


Finish = Callable[[Any], Verdict]

VERIFIED = Verdict("verified")
REPEAT = Verdict("repeat")
