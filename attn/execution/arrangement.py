"""Decide how a call's lengths reach a kernel. Reads none of them, and runs no attention.

Where a backend can, it reads a cache in place, or takes the caller's own offsets. Otherwise the lengths come
as a Packing and any padding is taken out, which suits every backend.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor

from attn.errors import caller_level
from attn.execution import unread
from attn.execution.layer import Layer
from attn.execution.padding import place
from attn.execution.splitting import must_split
from attn.selection import dispatch
from attn.spec.call import Call, Extent, Offsets
from attn.spec.lengths import Packing, RawLengths, may_read
from attn.spec.operands import Operands
from attn.spec.optional import check_slopes_batch
from attn.spec.options import Options
from attn.spec.sides import as_int32

Planner: TypeAlias = Callable[[Operands, Extent | None], dispatch.Plan]


class CacheLengths(NamedTuple):
    used_kv: Tensor
    max_kv: int | None
    cu_q: Tensor | None = None  # for packed queries
    max_q: int | None = None


def live(operands: Operands, options: Options, raw: RawLengths, plan: Planner) -> Layer | None:
    """None unless a kernel takes the caller's tensors as they lie on the GPU."""
    if not operands.q.is_cuda or raw.seqlens_q is not None:
        return None
    return (_live_cache if _is_cache(operands, options) else _live_offsets)(operands, raw, plan)


def of_packing(operands: Operands, options: Options, packing: Packing, plan: Planner) -> Layer:
    paged, is_read = operands.block_table is not None, packing.offsets is not None
    cache = cache_lengths(packing, operands, options)
    if cache is not None and (layer := over_cache(operands, cache, plan)):
        # The kernel gets the Packing's own copy of lengths that were read, but the caller's table.
        return layer._replace(checks=() if is_read and not paged else layer.checks, is_reusable=is_read)
    offsets, padding = place(packing, operands)
    chosen = plan(operands, offsets and offsets.extent)
    warning = None if padding is None or paged else _one_padded_side(packing, operands, chosen.call)
    if warning is not None:
        warnings.warn(warning, stacklevel=caller_level())
    # Pages are gathered by the table's present values.
    return Layer(chosen, offsets, padding, is_reusable=is_read and not paged and warning is None)


def _is_cache(operands: Operands, options: Options) -> bool:
    q, k = operands.q, operands.k
    if operands.block_table is not None:
        return True
    may_be = q.dim() == 4 and not (options.dropout_p or operands.needs_grad())
    # Comparing the two lengths would constrain an exported program. The operator serves either way.
    return may_be and (torch.compiler.is_exporting() or q.shape[1] < k.shape[1])


def cache_lengths(packing: Packing, operands: Operands, options: Options) -> CacheLengths | None:
    """None unless the keys alone are padded, or paged."""
    q, query, key = operands.q, packing.q, packing.kv
    if key is None or (operands.block_table is None and key.fills(operands.k.shape)):
        return None
    if query is not None and (query.starts is not None or (q.dim() == 4 and not query.fills(q.shape))):
        return None
    if not _is_cache(operands, options):
        return None
    used = key.cu.diff() if key.lengths is None else key.lengths
    if query is None or q.dim() == 4:
        return CacheLengths(used, key.as_seen().longest)
    query = unread.packed(query.as_seen(), q.shape[0])
    return CacheLengths(used, key.as_seen().longest, query.cu, query.longest)


def over_cache(operands: Operands, lengths: CacheLengths, plan: Planner) -> Layer | None:
    """None if no backend reads it in place."""
    (used, max_kv, cu_q, max_q), q, table = lengths, operands.q, operands.block_table
    max_kv = operands.room() if max_kv is None else min(max_kv, operands.room())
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
    offsets = None if cu_q is None else Offsets(cu_q, cu_q, None, None, extent)
    if chosen.backend.checks_cache(chosen.call) and not extent.is_empty:
        return Layer(chosen, offsets, None, used, table)
    check = partial(unread.check_cache, used, max_kv, table, operands.k.shape)
    return Layer(chosen, offsets, None, used, table, (check,))


def _live_cache(operands: Operands, raw: RawLengths, plan: Planner) -> Layer | None:
    q, table = operands.q, operands.block_table
    cu_q, cu_kv, _, used, max_q, max_kv = raw
    if cu_kv is not None or not _is_live(used, q, (torch.int32, torch.int64)):
        return None
    if used.shape[0] != (q if table is None else table).shape[0] or not (max_kv is None or _is_bound(max_kv)):
        return None
    if q.dim() == 4:
        if cu_q is not None or max_q is not None:
            return None
    elif not (_is_live(cu_q, q, (torch.int32,)) and _is_bound(max_q) and cu_q.shape[0] == used.shape[0] + 1):
        return None
    check_slopes_batch(operands.alibi_slopes, used.shape[0])
    narrow = as_int32(used)
    if (layer := over_cache(operands, CacheLengths(narrow, max_kv, cu_q, max_q), plan)) is None:
        return None
    of_queries = () if cu_q is None else (partial(unread.offsets, cu_q, max_q, q.shape[0], "cu_seqlens_q"),)
    return layer._replace(checks=(*of_queries, *layer.checks), is_reusable=narrow is used)


def _live_offsets(operands: Operands, raw: RawLengths, plan: Planner) -> Layer | None:
    """Offsets as FlashAttention takes them: int32 prefix sums on the GPU, with their bounds."""
    q, k = operands.q, operands.k
    cu_q, cu_kv, _, seqlens_kv, max_q, max_kv = raw
    if cu_kv is None:
        cu_kv, max_kv = cu_q, max_q if max_kv is None else max_kv
    if q.dim() != 3 or seqlens_kv is not None or not may_read(q.device):
        return None
    if not (_is_live(cu_q, q, (torch.int32,)) and _is_live(cu_kv, q, (torch.int32,))):
        return None
    if not (_is_bound(max_q) and _is_bound(max_kv)):
        return None
    extent = Extent.within(cu_q.shape[0] - 1, min(max_q, q.shape[0]), min(max_kv, k.shape[0]), cu_q is cu_kv)
    chosen = plan(operands, extent)
    if chosen.backend is None or not chosen.backend.prefers_live_offsets(chosen.call):
        return None
    check_slopes_batch(operands.alibi_slopes, extent.batch)
    checks = [unread.offsets_check(cu_q, max_q, q.shape[0], "cu_seqlens_q")]
    if cu_kv is not cu_q or (max_kv, k.shape[0]) != (max_q, q.shape[0]):
        checks.append(unread.offsets_check(cu_kv, max_kv, k.shape[0], "cu_seqlens_kv"))
    return Layer(chosen, Offsets(cu_q, cu_kv, None, None, extent), checks=tuple(checks), is_reusable=True)


def _is_live(x: object, q: Tensor, dtypes: tuple[torch.dtype, ...]) -> TypeGuard[Tensor]:
    """Whether a kernel can read it as it is. Anything else goes the long way, which names what is wrong."""
    return isinstance(x, Tensor) and x.dtype in dtypes and x.device == q.device and x.stride() == (1,)


def _is_bound(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def _one_padded_side(packing: Packing, operands: Operands, call: Call) -> str | None:
    """Self-attention with one side's lengths left out is well defined, and never what was meant."""
    if operands.q.dim() == 3 or operands.q.shape[1] != operands.k.shape[1]:
        return None
    if packing.kv is None:
        given, missing, effect = "seqlens_q", "seqlens_kv", "queries see the keys in the padding"
    elif packing.q is None and (call.causal or call.windowed):
        given, missing, effect = "seqlens_kv", "seqlens_q", "the mask is shifted by the padding"
    else:
        return None
    return (
        f"{given} is given without {missing}, so that side counts as unpadded and {effect}. "
        f"Pass {missing} too: for self-attention, the same lengths"
    )
