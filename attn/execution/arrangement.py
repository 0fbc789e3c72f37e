"""Decide how a call with lengths reaches a kernel, and check the lengths. Runs no attention.

Where a backend can, it reads a cache in place, or takes the caller's own offsets. Otherwise the lengths are
read on the host and any padding is taken out, which suits every backend.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.errors import caller_level
from attn.execution import unread
from attn.execution.checking import begin_check, checked_packing
from attn.execution.padding import Padding, place
from attn.execution.splitting import must_split
from attn.selection import dispatch
from attn.spec.call import Call, Extent, Offsets
from attn.spec.lengths import Lengths, Packing, RawLengths, may_read
from attn.spec.operands import Operands
from attn.spec.optional import check_slopes_batch
from attn.spec.options import Options
from attn.spec.sides import as_int32

Planner: TypeAlias = Callable[[Operands, Extent | None], dispatch.Plan]


class Arrangement(NamedTuple):
    plan: dispatch.Plan
    operands: Operands
    offsets: Offsets | None = None
    padding: Padding | None = None  # to be taken out before the kernel, and put back after it
    finish_check: Callable[[], None] | None = None  # to be called once the kernel is launched


class CacheLengths(NamedTuple):
    used_kv: Tensor
    max_kv: int | None
    cu_q: Tensor | None = None  # for packed queries
    max_q: int | None = None


def arrange(
    operands: Operands, options: Options, lengths: Lengths, needs_lse: bool, forced: str | None
) -> Arrangement:
    def plan(operands: Operands, extent: Extent | None) -> dispatch.Plan:
        return dispatch.plan_for(operands, options, extent, needs_lse, forced)

    q, k, paged = operands.q, operands.k, operands.block_table is not None
    is_cache = paged or (may_be_cache(operands, options) and q.shape[1] < k.shape[1])
    if isinstance(lengths, RawLengths) and q.is_cuda:
        live = _live_cache(operands, lengths, plan) if is_cache else _live_offsets(operands, lengths, plan)
        if live is not None:
            return live
    packing = checked_packing(lengths, operands)
    cache = cache_lengths(packing, operands) if is_cache else None
    if cache is not None and (in_place := over_cache(operands, cache, plan)):
        if paged or packing.offsets is None:  # else the kernel gets the Packing's own copy of the lengths
            unread.check_cache(in_place.plan, in_place.operands)
        return in_place
    offsets, padding = place(packing, operands)
    chosen = plan(operands, offsets and offsets.extent)
    if padding is not None and not paged:
        _warn_of_one_padded_side(packing, operands, chosen.call)
    return Arrangement(chosen, operands, offsets, padding)


def may_be_cache(operands: Operands, options: Options) -> bool:
    return operands.q.dim() == 4 and not (options.dropout_p or operands.needs_grad())


def cache_lengths(packing: Packing, operands: Operands) -> CacheLengths | None:
    """None unless the keys alone are padded, or paged."""
    q, query, key = operands.q, packing.q, packing.kv
    if key is None or (operands.block_table is None and key.fills(operands.k.shape)):
        return None
    if query is not None and (query.starts is not None or (q.dim() == 4 and not query.fills(q.shape))):
        return None
    used = key.cu.diff() if key.lengths is None else key.lengths
    if query is None or q.dim() == 4:
        return CacheLengths(used, key.as_seen().longest)
    query = unread.packed(query.as_seen(), q.shape[0])
    return CacheLengths(used, key.as_seen().longest, query.cu, query.longest)


def over_cache(operands: Operands, lengths: CacheLengths, plan: Planner) -> Arrangement | None:
    """None if no backend reads it in place."""
    (used, max_kv, cu_q, max_q), q, table = lengths, operands.q, operands.block_table
    room = operands.k.shape[1] * (1 if table is None else table.shape[1])
    max_kv = room if max_kv is None else min(max_kv, room)
    max_q = q.shape[-3] if max_q is None else min(max_q, q.shape[-3])
    extent = Extent.of_cache(used.shape[0], max_q, max_kv, packed=cu_q is not None)
    operands = Operands(*operands[:3], used, *operands[4:])
    chosen = plan(operands, extent)
    if chosen.backend is None:
        return None
    capacity = None if table is None else chosen.backend.capacity(chosen.call)
    if capacity is not None and must_split(capacity, operands, chosen.call):
        return None
    # A kernel that is given pages takes no offsets for the keys, or ignores them.
    return Arrangement(chosen, operands, None if cu_q is None else Offsets(cu_q, cu_q, None, None, extent))


def _live_cache(operands: Operands, raw: RawLengths, plan: Planner) -> Arrangement | None:
    q, table = operands.q, operands.block_table
    cu_q, cu_kv, seqlens_q, used, max_q, max_kv = raw
    if cu_kv is not None or seqlens_q is not None or not _is_live(used, q, (torch.int32, torch.int64)):
        return None
    assert isinstance(used, Tensor)
    if used.shape[0] != (q if table is None else table).shape[0] or not (max_kv is None or _is_bound(max_kv)):
        return None
    if q.dim() == 4 and (cu_q is not None or max_q is not None):
        return None
    if q.dim() == 3 and not (_is_live(cu_q, q, (torch.int32,)) and _is_bound(max_q)):
        return None
    assert cu_q is None or isinstance(cu_q, Tensor)
    if cu_q is not None and cu_q.shape[0] != used.shape[0] + 1:
        return None
    check_slopes_batch(operands.alibi_slopes, used.shape[0])
    narrow = used.int() if may_read(q.device) else as_int32(used)  # the host checks the wide ones
    if (in_place := over_cache(operands, CacheLengths(narrow, max_kv, cu_q, max_q), plan)) is None:
        return None
    if (finish := begin_check(raw, operands)) is None:
        if cu_q is not None:
            unread.offsets(cu_q, max_q, q.shape[0], "cu_seqlens_q")
        unread.check_cache(in_place.plan, in_place.operands)
        return in_place
    if cu_q is not None:
        finish()
        return in_place
    # Lengths change with every step. Clamped, they are safe, so the GPU can work while they are checked.
    safe = operands._replace(
        used_kv=used.clamp(0, in_place.plan.call.extent.max_kv).int(),
        block_table=None if table is None else table.clamp(0, operands.k.shape[0] - 1),
    )
    return Arrangement(in_place.plan, safe, finish_check=finish)


def _live_offsets(operands: Operands, raw: RawLengths, plan: Planner) -> Arrangement | None:
    """Offsets as FlashAttention takes them: int32 prefix sums on the GPU, with their bounds."""
    q, k = operands.q, operands.k
    cu_q, cu_kv, seqlens_q, seqlens_kv, max_q, max_kv = raw
    if cu_kv is None:
        cu_kv, max_kv = cu_q, max_q if max_kv is None else max_kv
    if q.dim() != 3 or seqlens_q is not None or seqlens_kv is not None or not may_read(q.device):
        return None
    if not all(_is_live(cu, q, (torch.int32,)) for cu in (cu_q, cu_kv)) or not all(
        map(_is_bound, (max_q, max_kv))
    ):
        return None
    assert isinstance(cu_q, Tensor) and isinstance(cu_kv, Tensor) and max_q is not None and max_kv is not None  # noqa: PT018
    extent = Extent.within(cu_q.shape[0] - 1, min(max_q, q.shape[0]), min(max_kv, k.shape[0]), cu_q is cu_kv)
    chosen = plan(operands, extent)
    if chosen.backend is None or not chosen.backend.prefers_live_offsets(chosen.call):
        return None
    check_slopes_batch(operands.alibi_slopes, extent.batch)
    if finish := begin_check(raw, operands):
        finish()
    else:
        unread.offsets(cu_q, max_q, q.shape[0], "cu_seqlens_q")
        if cu_kv is not cu_q or (max_kv, k.shape[0]) != (max_q, q.shape[0]):
            unread.offsets(cu_kv, max_kv, k.shape[0], "cu_seqlens_kv")
    if chosen.call.needs_grad:  # the caller may fill its tensors with the next batch before backward
        cu_q, cu_kv = (cu_q.clone(),) * 2 if extent.square else (cu_q.clone(), cu_kv.clone())
    return Arrangement(chosen, operands, Offsets(cu_q, cu_kv, None, None, extent))


def _is_live(x: object, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether a kernel can read it as it is. Anything else goes the long way, which names what is wrong."""
    return isinstance(x, Tensor) and x.dtype in dtypes and x.device == q.device and x.stride() == (1,)


def _is_bound(value: object) -> bool:
    return type(value) is int and value >= 0


def _warn_of_one_padded_side(packing: Packing, operands: Operands, call: Call) -> None:
    """Self-attention with one side's lengths left out is well defined, and never what was meant."""
    if operands.q.dim() == 3 or operands.q.shape[1] != operands.k.shape[1]:
        return
    if packing.kv is None:
        given, missing, effect = "seqlens_q", "seqlens_kv", "queries see the keys in the padding"
    elif packing.q is None and (call.causal or call.windowed):
        given, missing, effect = "seqlens_kv", "seqlens_q", "the mask is shifted by the padding"
    else:
        return
    warnings.warn(
        f"{given} is given without {missing}, so that side counts as unpadded and {effect}. "
        f"Pass {missing} too: for self-attention, the same lengths",
        stacklevel=caller_level(),
    )
