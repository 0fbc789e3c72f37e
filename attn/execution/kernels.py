"""Run a backend in either direction, on tensors of any size and strides."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from attn.backends.base import Backend, Forward, Gradients
from attn.spec.call import Call, Offsets, lse_shape
from attn.spec.operands import Operands


def forward(backend: Backend, operands: Operands, call: Call, offsets: Offsets | None) -> Forward:
    """On whichever of the process's GPUs holds the tensors."""
    q, k, v = operands[:3]
    if call.extent.is_empty:
        lse = q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)
        return q.new_zeros(*q.shape[:-1], call.dim_v), lse, None
    if call.gpu is not None:
        if call.device.index != torch.cuda.current_device():
            with torch.cuda.device(call.device):
                return forward(backend, operands, call, offsets)
        if backend.needs_aligned:
            q, k, v = _aligned(q), _aligned(k), _aligned(v)
    return backend.forward(q, k, v, call, offsets, **operands.optional)


def backward(
    backend: Backend, dout: Tensor, operands: Operands, saved: Forward, call: Call, offsets: Offsets | None
) -> Gradients:
    """Autograd has already made the tensors' GPU the current one."""
    q, k, v = operands[:3]
    out, lse, seeds = saved
    if call.extent.is_empty:
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    if call.gpu is not None and backend.needs_aligned:
        dout, q, k, v, out = map(_aligned, (dout, q, k, v, out))
    saved = out, lse.contiguous(), seeds
    return backend.backward(dout, q, k, v, saved, call, offsets, **operands.optional)


def _aligned(x: Tensor) -> Tensor:
    if _strides_suit(x.stride()) and not x.data_ptr() & 15:
        return x
    return x.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=4096)
def _strides_suit(strides: tuple[int, ...]) -> bool:
    """Kernels load 16 bytes at a time, and the bulk copy engine takes no stride of zero."""
    return strides[-1] == 1 and all(stride and stride % 8 == 0 for stride in strides[:-1])
