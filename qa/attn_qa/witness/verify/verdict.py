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


class Unverifiable(Exception):
    """This call cannot be judged. The message is a short reason, the same for all such calls."""


class BadOffsets(Exception):
    """Offsets, lengths or pages point outside their tensors."""


class BadCount(BadOffsets):
    """The arguments disagree on the number of sequences. Kernels can see that, and most refuse the call."""
