"""Run a backend in either direction, and join the two under autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Backend, Forward, Gradients
from attn.spec.call import Call, Offsets, lse_shape


def forward(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None
) -> Forward:
    """`Backend.forward` for tensors of any size and strides, on any of the process's GPUs."""
    q, k, v = _laid_out(backend, call, q, k, v)
    return _launch_forward(backend, q, k, v, call, offsets)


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
    dout, q, k, v, out = _laid_out(backend, call, dout, q, k, v, saved[0])
    return backend.backward(dout, q, k, v, (out, saved[1].contiguous(), saved[2]), call, offsets)


def attend(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None
) -> tuple[Tensor, Tensor]:
    """The differentiable output, and the LSE, which carries no gradient."""
    if not call.needs_grad or (backend.differentiates_itself(call) and not _is_empty(call)):
        out, lse, _ = forward(backend, q, k, v, call, offsets)
        if call.needs_grad and out.grad_fn is not None:
            strides = out.stride() if backend.reads_gradient_like_output else None
            out.grad_fn.register_prehook(functools.partial(_lay_out_gradient, strides))
        return out, lse
    result: tuple[Tensor, list[Tensor]] = _Attention.apply(q, k, v, (backend, call, offsets))
    return result[0], result[1][0]


def for_tensors_like(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call
) -> Callable[[Tensor, Tensor, Tensor, Offsets | None], tuple[Tensor, Tensor]]:
    """`attend`, less what it need not ask again of tensors with these sizes and strides."""

    def in_full(q: Tensor, k: Tensor, v: Tensor, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
        return attend(backend, q, k, v, call, offsets)

    suited = backend.needs_aligned and all(_strides_suit(x.stride()) for x in (q, k, v))
    if call.gpu is None or call.needs_grad or _is_empty(call) or not suited:
        return in_full
    launch, gpu = backend.bound(call), call.device.index

    def directly(q: Tensor, k: Tensor, v: Tensor, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15 or torch._C._cuda_getDevice() != gpu:
            return in_full(q, k, v, offsets)
        return launch(q, k, v, offsets)[:2]

    return directly


def _lay_out_gradient(
    strides: tuple[int, ...] | None, gradients: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...] | None:
    """PyTorch's own backward leaves a slice of a larger gradient, as `cat` gives, at any address."""
    dout = gradients[0]
    if dout is None:
        return None
    if not dout.data_ptr() & 15:
        if strides is None or dout.stride() == strides:
            return None
        if all(a == b or size == 1 for a, b, size in zip(dout.stride(), strides, dout.shape, strict=True)):
            return dout.as_strided(dout.shape, strides), *gradients[1:]
    copy = dout.new_empty(dout.shape) if strides is None else dout.new_empty_strided(dout.shape, strides)
    return copy.copy_(dout), *gradients[1:]


class _Attention(torch.autograd.Function):
    """Every microsecond here is paid by each layer at each step, so it does the least that is safe."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: tuple[Backend, Call, Offsets | None]
    ) -> tuple[Tensor, list[Tensor]]:
        backend, call, offsets = ctx.plan = plan
        q, k, v = _laid_out(backend, call, q, k, v)
        out, lse, seeds = _launch_forward(backend, q, k, v, call, offsets)
        ctx.save_for_backward(q, k, v, out, lse, seeds)
        return out, [lse]  # autograd does not look into a list, so the LSE stays out of the graph

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True: the results must refuse a second derivative
            return _backward_once(ctx, dout, _)
        backend, call, offsets = ctx.plan
        q, k, v, out, lse, seeds = ctx.saved_tensors
        if _is_empty(call):
            return *backward(backend, dout, q, k, v, (out, lse, seeds), call, offsets), None
        (dout,) = _laid_out(backend, call, dout)
        return *backend.backward(dout, q, k, v, (out, lse, seeds), call, offsets), None


_backward_once = torch.autograd.function.once_differentiable(_Attention.backward)


def _is_empty(call: Call) -> bool:
    extent = call.extent
    return not (extent.batch and extent.max_q and extent.max_kv)


def _launch_forward(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None
) -> Forward:
    if _is_empty(call):
        lse = q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)
        return q.new_zeros(*q.shape[:-1], call.dim_v), lse, None
    if call.gpu is None or call.device.index == torch._C._cuda_getDevice():
        return backend.forward(q, k, v, call, offsets)
    with torch.cuda.device(call.device):
        return backend.forward(q, k, v, call, offsets)


def _laid_out(backend: Backend, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    if call.gpu is None or not backend.needs_aligned:
        return tensors
    return [
        x
        if _strides_suit(x.stride()) and not x.data_ptr() & 15
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


@functools.lru_cache(maxsize=4096)
def _strides_suit(strides: tuple[int, ...]) -> bool:
    """Kernels load 16 bytes at a time, and the bulk copy engine takes no stride of zero."""
    return strides[-1] == 1 and all(stride and stride % 8 == 0 for stride in strides[:-1])
