"""The torch.library boundary. A custom op costs tens of microseconds, so only compiled code crosses it.

The backend is chosen inside the ops, when they run: a graph with dynamic shapes stays valid for all of
them. Both directions choose from the same description, and so choose alike.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Backend
from attn.execution import kernels
from attn.selection import dispatch
from attn.spec.call import Call, Extent, Offsets, gpu_of, lse_shape
from attn.spec.options import Options, describe

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_q, Tensor? cu_kv, SymInt max_q, SymInt max_kv, "
    "SymInt? left, SymInt? right, float? scale, float dropout_p, float softcap, SymInt? num_splits, "
    "bool deterministic, bool needs_grad, str? backend"
)
_TENSORS = 5


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    offsets: Offsets | None,
    needs_grad: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    sequences: tuple[Any, ...] = (None, None, 0, 0)
    if offsets is not None:
        sequences = (offsets.cu_q, offsets.cu_kv, offsets.extent.max_q, offsets.extent.max_kv)
    # The compiler merges calls with equal inputs, but never two empty tensors: each keeps its own dropout.
    nonce = torch.empty(0, device=q.device) if options.dropout_p else None
    out, lse, _ = forward(nonce, q, k, v, *sequences, *options, needs_grad, backend)
    return out, lse.detach()


@torch.library.custom_op(
    "attn::forward",
    mutates_args=(),
    schema=f"(Tensor? nonce, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def forward(
    nonce: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    backend, call, offsets = _plan(q, k, v, *rest)
    out, lse, seeds = kernels.forward(backend, q, k, v, call, offsets)
    return out.contiguous(), lse.contiguous(), q.new_zeros(2, dtype=torch.int64) if seeds is None else seeds


@torch.library.custom_op(
    "attn::backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor lse, Tensor seeds, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
def backward(
    dout: Tensor, out: Tensor, lse: Tensor, seeds: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    backend, call, offsets = _plan(q, k, v, *rest)
    saved = out, lse, seeds if call.dropout_p else None
    dq, dk, dv = kernels.backward(backend, dout, q, k, v, saved, call, offsets)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@forward.register_fake
def _(nonce: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(lse_shape(q), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, q.new_empty(2, dtype=torch.int64)


@backward.register_fake
def _(
    dout: Tensor, out: Tensor, lse: Tensor, seeds: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[1 : 1 + _TENSORS])
    ctx.scalars = inputs[1 + _TENSORS :]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return None, *backward(dout, *ctx.saved_tensors, *ctx.scalars), None, None, *(None for _ in ctx.scalars)


forward.register_autograd(_differentiate, setup_context=_save)


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_kv: Tensor | None,
    max_q: int,
    max_kv: int,
    *rest: Any,
) -> tuple[Backend, Call, Offsets | None]:
    *options, needs_grad, forced = rest
    call = describe(
        Options(*options), (q.shape, k.shape, v.shape), (q.dtype,) * 3, (q.device,) * 3, needs_grad
    )
    if cu_q is None or cu_kv is None:
        offsets = None
    elif q.is_cpu:  # already on the host
        offsets = Offsets.from_host(cu_q.tolist(), cu_kv.tolist(), q.device)
    else:
        extent = Extent.unread(len(cu_q) - 1, min(max_q, len(q)), min(max_kv, len(k)))
        offsets = Offsets(cu_q, cu_kv, None, None, extent)
    extent = call.extent if offsets is None else offsets.extent
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    call = call._replace(gpu=gpu_of(q.device), deterministic=deterministic).fit(extent, call.left, call.right)
    return dispatch.backend_for(call, forced), call, offsets
