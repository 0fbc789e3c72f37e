"""Limits and quirks of the FlashAttention 2 kernel, which PyTorch also bundles."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from attn.backends.base import tensor_core_limits
from attn.spec.call import Call


def limits(call: Call) -> Iterator[str]:
    yield from tensor_core_limits(call)
    if call.dim_qk > 256:
        yield f"takes head dimensions up to 256, got {call.dim_qk}"
    if call.dim_v != call.dim_qk:
        yield f"needs equal key and value dimensions, got {call.dim_qk} and {call.dim_v}"
    small_shared_memory = call.gpu is not None and call.gpu.sm in (86, 87, 89, 120, 121)
    if small_shared_memory and call.needs_grad and call.dropout_p and call.dim_qk > 192:
        yield "has no backward with dropout above head dimension 192 on this GPU"
    # The kernel drops a right side that reaches the key length, and uses that length for an open one.
    extent = call.extent
    wide_right = call.right is None or call.right >= extent.max_kv
    if call.windowed and wide_right and not extent.packed and extent.max_q > extent.max_kv + 1:
        yield "misplaces a window that reaches right beyond the key length when queries outnumber keys"


def packed_bounds(call: Call) -> tuple[int, int]:
    """The longest query and key lengths to declare, raised where the true ones lead the kernel astray."""
    max_q, max_kv = call.extent.max_q, call.extent.max_kv
    # At 1 it assumes exactly one query in every sequence and scrambles the LSE of grouped heads.
    return max(max_q, 2), max(max_q, max_kv) if call.windowed else max_kv


def lse_from_kernel(lse: Tensor, call: Call) -> Tensor:
    """The kernel marks a query that sees no key with +inf."""
    if call.needs_lse and call.has_blind_rows:
        return lse.nan_to_num(math.nan, posinf=-math.inf, neginf=-math.inf)
    return lse


def lse_for_kernel(lse: Tensor, call: Call) -> Tensor:
    return lse.nan_to_num(math.nan, posinf=math.inf, neginf=math.inf) if call.has_blind_rows else lse
