"""cuDNN through PyTorch's own op, which needs no further package."""

from __future__ import annotations

import math
import struct

import torch
from torch import Tensor

from attn import torch_private
from attn.backends.base import NO_LSE, Forward, Gradients
from attn.spec.call import Call


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, mask: Tensor | None = None) -> Forward:
    blind = bias = None
    if mask is not None:  # a query that sees no key may get NaN, so it is shown all, and cleared afterwards
        blind = ~mask.any(-1, keepdim=True)
        bias = _bias(mask | blind, call)
    result = torch_private.cudnn_forward(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        bias,
        call.needs_lse,
        own_dropout_p(call.dropout_p),
        call.right == 0,
        scale=call.scale,
    )
    seeds = torch.stack((result[6], result[7])).view(2) if call.dropout_p else None
    out, lse = result[0], result[1].squeeze(3) if call.needs_lse else NO_LSE
    if blind is not None:
        out.masked_fill_(blind, 0)
        lse = lse.masked_fill(blind[..., 0], -math.inf) if call.needs_lse else lse
    return out.transpose(1, 2), lse, seeds


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Forward, call: Call, mask: Tensor | None = None
) -> Gradients:
    out, lse, seeds = saved
    if mask is not None:  # any ordinary number gives a blind row weights of zero
        lse = lse.masked_fill(lse == -math.inf, 0)
    if seeds is None:  # the op wants them even without dropout, and never reads them
        seeds = q.new_empty(2, dtype=torch.int64)
    seed, offset = seeds.unbind()
    dq, dk, dv = torch_private.cudnn_backward(
        laid_out_like(q, dout).transpose(1, 2),
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        laid_out_like(q, out).transpose(1, 2),
        lse.unsqueeze(3),
        seed,
        offset,
        None if mask is None else _bias(mask, call),
        *(None, None),  # no offsets
        call.extent.max_q,
        call.extent.max_kv,
        own_dropout_p(call.dropout_p),
        call.right == 0,
        scale=call.scale,
    )
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def own_dropout_p(dropout_p: float) -> float:
    """The same rate in other bits, which gives attn plans of its own in PyTorch's cache.

    The cache's key is compared byte by byte. It holds this number, but not the strides of the output, its
    gradient and the LSE, nor the bias's dtype, nor whether the plan is deterministic. So a plan that is
    shared with another caller of the op may read those wrongly, whichever of the two came first.
    """
    if not dropout_p:
        return -0.0
    (bits,) = struct.unpack("i", struct.pack("f", dropout_p))  # backward narrows it to float32
    return float(struct.unpack("f", struct.pack("i", bits - 1))[0])


def _bias(mask: Tensor, call: Call) -> Tensor:
    shape = (call.extent.batch, mask.shape[1], call.extent.max_q, call.extent.max_kv)
    return mask.new_full(shape, -math.inf, dtype=call.dtype).masked_fill_(mask, 0)


def laid_out_like(q: Tensor, x: Tensor) -> Tensor:
    """`x` with no gaps, and with its axes in the order of q's.

    PyTorch finds a backward plan by the strides of q, k and v alone. The plan then reads the output and its
    gradient with the strides that they had when it was made, so those must follow from q's.
    """
    if q.is_contiguous() and x.is_contiguous():
        return x
    order = sorted(range(3), key=q.stride, reverse=True)
    return x.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
