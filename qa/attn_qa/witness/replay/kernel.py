"""One call, ready to run on some library."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Kernel(NamedTuple):
    name: str  # Its family, as the witness names it.
    forward: Callable[[], Tensor]  # The output, in q's layout.
    takes_deterministic: bool = False  # As an argument. Otherwise it follows PyTorch's switch.


class NotServed(Exception):
    """The library has no way to say this call."""
