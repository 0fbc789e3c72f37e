"""A call that is like an earlier one in all but its values goes straight to that one's kernel."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from attn.selection import switches
from attn.spec.call import Offsets
from attn.spec.lengths import Packing

Shortcut: TypeAlias = Callable[[Tensor, Tensor, Tensor, Offsets | None], tuple[Tensor, Tensor]]
_logger = logging.getLogger("attn")


def slot(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qkv_format: str,
    packing: Packing | None,
    return_lse: bool,
    options: tuple[Any, ...],
) -> list[Shortcut] | None:
    """Where such a call's shortcut is kept, once one has succeeded. None if it must go the whole way."""
    if _logger.isEnabledFor(logging.INFO):
        return None
    try:
        lengths = None if packing is None else packing.tight
        if packing is not None and (lengths is None or qkv_format != "thd"):
            return None
        facts = (
            (q.shape, q.stride(), q.dtype, q.device),
            (k.shape, k.stride(), k.dtype, k.device),
            (v.shape, v.stride(), v.dtype, v.device),
            (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled(),
            torch._C._get_deterministic_algorithms(),
            switches.snapshot(),
            qkv_format,
            lengths,
        )
        return _slot(facts, return_lse, *options)
    except (AttributeError, RuntimeError, TypeError):  # unhashable, or bad input, which the checks will name
        return None


@functools.lru_cache(maxsize=4096, typed=True)
def _slot(*key: object) -> list[Shortcut]:
    return []


forget = _slot.cache_clear
