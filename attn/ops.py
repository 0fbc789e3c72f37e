"""Run a backend in either direction, and join the two under autograd."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Backend, Forward, Gradients
from attn.call import Call, Offsets, lse_shape


def forward(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None
) -> Forward:
    """`Backend.forward` for tensors of any size and strides, on any of the process's GPUs."""
    if _is_empty(call):
        lse = q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)
        return q.new_zeros(*q.shape[:-1], call.dim_v), lse, None
    if call.gpu is not None:
        if call.device.index != torch.cuda.current_device():
            with torch.cuda.device(call.device):
                return forward(backend, q, k, v, call, offsets)
        if backend.needs_aligned:
            q, k, v = _aligned(q), _aligned(k), _aligned(v)
    return backend.forward(q, k, v, call, offsets)


def backward(
    backend: Backend,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Forward,
    call: Call,
    offsets: Offsets | None,
) -> Gradients:
    """`Backend.backward`, likewise. Autograd has already made the tensors' GPU the current one."""
    if _is_empty(call):
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    if call.gpu is not None and backend.needs_aligned:
        dout, q, k, v = _aligned(dout), _aligned(q), _aligned(k), _aligned(v)
        saved = _aligned(saved[0]), saved[1].contiguous(), saved[2]
    return backend.backward(dout, q, k, v, saved, call, offsets)


def attend(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None
) -> tuple[Tensor, Tensor]:
    """The differentiable output, and the LSE, which carries no gradient."""
    result: tuple[Tensor, Tensor]
    if call.needs_grad:
        result = _Attention.apply(q, k, v, (backend, call, offsets))
    else:
        result = forward(backend, q, k, v, call, offsets)[:2]
    return result


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: tuple[Backend, Call, Offsets | None]
    ) -> tuple[Tensor, Tensor]:
        backend, call, offsets = ctx.plan = plan
        out, lse, seeds = forward(backend, q, k, v, call, offsets)
        ctx.save_for_backward(q, k, v, out, lse, seeds)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return None, None, None, None
        backend, call, offsets = ctx.plan
        q, k, v, out, lse, seeds = ctx.saved_tensors
        return *backward(backend, dout, q, k, v, (out, lse, seeds), call, offsets), None


def _is_empty(call: Call) -> bool:
    extent = call.extent
    return not (extent.batch and extent.max_q and extent.max_kv)


def _aligned(x: Tensor) -> Tensor:
    """Kernels load 16 bytes at a time, and the bulk copy engine takes no stride of zero."""
    *outer, last = x.stride()
    if last == 1 and not (math.gcd(*outer) & 7 or 0 in outer or x.data_ptr() & 15):
        return x
    return x.clone(memory_format=torch.contiguous_format)
