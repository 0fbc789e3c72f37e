"""Attention sinks for any kernel: one more logit in each row's softmax, which carries no value.

A kernel's backward needs no word of them. Given the output and LSE that `add_sinks_` returns, it gives the
true dq, dk and dv, as it does for any block of a larger attention.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def add_sinks_(
    out: Tensor, lse: Tensor, sinks: Tensor, levels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Scales `out` in place. `lse` is (batch, heads, length) or (heads, tokens), and `sinks` is (heads,).

    With `levels`, the LSE that is given and the one that is returned are both less those.
    """
    logits = sinks.to(lse.dtype)[:, None]
    if levels is not None:
        logits = (logits - levels).to(lse.dtype)
    # Unclamped, a query that sees neither a key nor a sink would get NaN.
    kept = (lse - logits.clamp(min=torch.finfo(lse.dtype).min)).sigmoid_()
    return out.mul_(kept.mT[..., None]), torch.logaddexp(lse, logits)


def sinks_gradient(
    sinks: Tensor,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    dlse: Tensor | None = None,
    cu_q: Tensor | None = None,
) -> Tensor:
    """From the results of `add_sinks_`. With `cu_q`, tokens after the last sequence may hold anything."""
    by_query = -(dout.to(lse.dtype) * out).sum(-1).mT
    if dlse is not None:
        by_query = by_query + dlse
    counted = lse != -math.inf
    if cu_q is not None:
        counted = counted & (torch.arange(lse.shape[-1], device=lse.device) < cu_q[-1])
    by_head = (by_query * (sinks.to(lse.dtype)[:, None] - lse).exp()).where(counted, 0).sum(-1)
    return by_head.sum_to_size(sinks.shape).to(sinks.dtype)
