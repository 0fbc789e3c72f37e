"""Whether a backend may keep a tensor that it makes on a GPU, for later calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from attn.spec.lengths import may_read

_is_forbidden = ContextVar("is_forbidden", default=False)


def may_keep(device: torch.device) -> bool:
    """A captured graph would outlive a tensor that is kept, so it gets one of its own."""
    return not _is_forbidden.get() and may_read(device)


@contextlib.contextmanager
def nothing_kept() -> Iterator[None]:
    """For a compiled program's operators.

    With CUDA graphs, their first run is not captured, but takes memory that must be free when it ends.
    """
    token = _is_forbidden.set(True)
    try:
        yield
    finally:
        _is_forbidden.reset(token)
