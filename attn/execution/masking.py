"""Fold lengths into an explicit mask, whose positions would be lost if the padding were taken out."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attn.execution import unread
from attn.spec.lengths import Packing
from attn.spec.operands import Operands, additive
from attn.spec.options import Options
from attn.spec.sides import Side


def fold_lengths(operands: Operands, options: Options, packing: Packing) -> tuple[Operands, Options, Tensor]:
    """The same call with no lengths, and which queries are real, as (batch, length).

    A window and ALiBi align with the end of each sequence, so they go into the mask too.
    """
    q, k, v, mask, slopes = *operands[:3], operands.attn_mask, operands.alibi_slopes
    assert mask is not None
    if operands.block_table is not None:
        assert packing.kv is not None
        table = unread.paged(packing.kv.as_seen(), operands.block_table, k)[1].clamp(0, len(k) - 1)
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    from_last_q, from_last_kv = _from_last(packing.q, q), _from_last(packing.kv, k)
    real_q, real_kv = from_last_q <= 0, from_last_kv <= 0
    visible = real_kv[:, None] if packing.q is None else real_kv[:, None] & real_q[..., None]
    if options.left is not None:
        visible = visible & (from_last_kv[:, None] >= from_last_q[..., None] - options.left)
    if options.right is not None:
        visible = visible & (from_last_kv[:, None] <= from_last_q[..., None] + options.right)
    if slopes is not None:
        distance = (from_last_kv[:, None] - from_last_q[..., None]).abs()
        dtype = slopes.dtype if mask.dtype == torch.bool else torch.float64  # or -1e9 would swallow ALiBi
        mask = additive(mask, dtype) - slopes[..., None, None] * distance[:, None]
    mask = mask.where(visible[:, None], False if mask.dtype == torch.bool else -math.inf)
    q, k, v = (x.where(real[..., None, None], 0) for x, real in ((q, real_q), (k, real_kv), (v, real_kv)))
    folded = Operands(q, k, v, sinks=operands.sinks, attn_mask=mask)
    return folded, options._replace(left=None, right=None), real_q


def clear_padding(out: Tensor, lse: Tensor, real_q: Tensor, needs_lse: bool) -> tuple[Tensor, Tensor]:
    """Also keeps what the padding's gradient holds away from the kernel."""
    return out.where(real_q[..., None, None], 0), lse.where(real_q[:, None], -math.inf) if needs_lse else lse


def _from_last(side: Side | None, x: Tensor) -> Tensor:
    """Each token's position, counted from its sequence's last token, so that padding is positive."""
    lengths = x.shape[1] if side is None else unread.padded(side.as_seen(), x.shape[1]).cu.diff()[:, None]
    return torch.arange(1, x.shape[1] + 1, device=x.device)[None] - lengths
