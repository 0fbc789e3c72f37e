"""One call, ready to run on some library."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Kernel(NamedTuple):
    name: str  # Its family, as the witness names it.
    forward: Callable[[], Tensor]  # The output, in q's layout.


class NotServed(Exception):
    """The library has no way to say this call."""
