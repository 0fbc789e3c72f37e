"""Run a backend in either direction, on tensors of any size and strides."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attn.backends.base import NO_LSE, Backend, Bound, Capacity, Forward, Gradients
from attn.execution.splitting import must_split, split
from attn.spec.call import Call, Offsets, lse_shape
from attn.spec.operands import Operands

_LONGEST_TILE = 256  # rows


def bind(backend: Backend, operands: Operands, call: Call) -> Bound | None:
    """`forward` for any tensors with these sizes and strides. It holds none of them.

    None if there is more to do than one launch on the current GPU.
    """
    capacity = backend.capacity(call)
    if call.extent.is_empty or (capacity is not None and must_split(capacity, operands, call)):
        return None
    if call.gpu is not None and call.device.index != torch.cuda.current_device():
        return None
    launch = backend.bound_to_layout(operands, call)
    if launch is None or call.gpu is None or not backend.needs_aligned:
        return launch
    if not all(_strides_suit(x, capacity) for x in operands[:3]):
        return None

    def run(x: Operands, offsets: Offsets | None) -> Forward | None:
        return None if (x.q.data_ptr() | x.k.data_ptr() | x.v.data_ptr()) & 15 else launch(x, offsets)

    return run


def forward(
    backend: Backend, operands: Operands, call: Call, offsets: Offsets | None, levels: Tensor | None = None
) -> Forward:
    """On whichever of the process's GPUs holds the tensors. A call that is split has seeds for each part."""
    if call.extent.is_empty:
        return *_unseen(operands.q, call), None
    if call.gpu is not None and call.device.index != torch.cuda.current_device():
        with torch.cuda.device(call.device):
            return forward(backend, operands, call, offsets, levels)
    capacity = backend.capacity(call)
    if capacity is not None and must_split(capacity, operands, call):
        return _forward_in_parts(backend, capacity, operands, call, offsets, levels)
    q, k, v = operands[:3]
    if call.gpu is not None and backend.needs_aligned:
        q, k, v = _laid_out(q, capacity), _laid_out(k, capacity), _laid_out(v, capacity)
    optional = operands.optional()
    if levels is not None:
        optional["levels"] = levels
    return backend.forward(q, k, v, call, offsets, **optional)


def lse_with_nan(out: Tensor, lse: Tensor) -> Tensor:
    """FlashAttention gives a query whose output is NaN the LSE of one that sees no key. This makes it NaN."""
    return lse.add(out.detach()[..., 0].mT, alpha=0)


def backward(
    backend: Backend,
    dout: Tensor,
    operands: Operands,
    saved: Forward,
    call: Call,
    offsets: Offsets | None,
    dlse: Tensor | None = None,
    dmask: Tensor | None = None,
    levels: Tensor | None = None,
) -> Gradients:
    """Adds the mask's gradient to `dmask`. Autograd has already made the tensors' GPU the current one."""
    if operands.sinks is not None:  # `saved` holds all that they change
        operands = operands._replace(sinks=None)
    q, k, v = operands[:3]
    out, lse, seeds = saved
    if call.extent.is_empty:
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    capacity = backend.capacity(call)
    if capacity is not None and must_split(capacity, operands, call):
        return _backward_in_parts(
            backend, capacity, dout, operands, saved, call, offsets, dlse, dmask, levels
        )
    if call.gpu is not None and backend.needs_aligned:
        dout, q, k, v, out = (_laid_out(x, capacity) for x in (dout, q, k, v, out))
    lse, optional = lse.contiguous(), operands.optional()
    if dmask is not None:
        optional["dmask"] = dmask
    if levels is not None:
        optional["levels"] = levels
    if dlse is not None:
        dlse = dlse.masked_fill(lse == -math.inf, 0).contiguous()  # a query without keys may be given NaN
        if backend.takes_dlse(call):
            optional, dlse = optional | {"dlse": dlse}, None
    dq, dk, dv = backend.backward(dout, q, k, v, (out, lse, seeds), call, offsets, **optional)
    if dlse is None:
        return dq, dk, dv
    # A kernel takes each score's gradient to be P * (dout . v - dout . out). With no values, and with
    # dout . out = -dlse, that is P * dlse: exactly what the LSE passes on.
    dout, out = out.new_zeros(out.shape), out.new_zeros(out.shape)
    dout[..., 0], out[..., 0] = dlse.mT, -1
    more = backend.backward(dout, q, k, v.new_zeros(v.shape), (out, lse, seeds), call, offsets, **optional)
    return dq.add_(more[0]), dk.add_(more[1]), dv


def mask_gradient_buffer(operands: Operands, call: Call) -> Tensor | None:
    """For `backward`, if the call needs one."""
    if operands.attn_mask is None or not call.mask_grad:
        return None
    return operands.attn_mask.new_zeros(operands.attn_mask.shape, dtype=call.lse_dtype)


def _unseen(q: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """The output and LSE of queries that see no key."""
    return q.new_zeros(*q.shape[:-1], call.dim_v), q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)


def _forward_in_parts(
    backend: Backend,
    capacity: Capacity,
    operands: Operands,
    call: Call,
    offsets: Offsets | None,
    levels: Tensor | None,
) -> Forward:
    out, lse = _unseen(operands.q, call)
    seeds = []
    for part in split(capacity, call, offsets):
        its_levels = None if levels is None else part.of_mask(levels)
        its_out, its_lse, its_seeds = forward(
            backend, part.of_operands(operands), part.call, part.offsets, its_levels
        )
        part.of_queries(out).copy_(its_out)
        if call.needs_lse:
            part.of_lse(lse).copy_(its_lse)
        if call.dropout_p:
            seeds.append(out.new_zeros(2, dtype=torch.int64) if its_seeds is None else its_seeds)
        del its_out  # gigabytes, which the next part needs
    return out, lse if call.needs_lse else NO_LSE, torch.stack(seeds) if seeds else None


def _backward_in_parts(
    backend: Backend,
    capacity: Capacity,
    dout: Tensor,
    operands: Operands,
    saved: Forward,
    call: Call,
    offsets: Offsets | None,
    dlse: Tensor | None,
    dmask: Tensor | None,
    levels: Tensor | None,
) -> Gradients:
    out, lse, seeds = saved
    dq, dk, dv = map(torch.zeros_like, operands[:3])
    for index, part in enumerate(split(capacity, call, offsets)):
        its_saved = part.of_queries(out), part.of_lse(lse), None if seeds is None else seeds[index]
        gradients = backward(
            backend,
            part.of_queries(dout),
            part.of_operands(operands),
            its_saved,
            part.call,
            part.offsets,
            None if dlse is None else part.of_lse(dlse),
            None if dmask is None else part.of_mask(dmask),
            None if levels is None else part.of_mask(levels),
        )
        part.of_queries(dq).copy_(gradients[0])
        part.of_keys(dk).add_(gradients[1])  # parts of one group of heads share their keys
        part.of_keys(dv).add_(gradients[2])
        del gradients
    return dq, dk, dv


def _laid_out(x: Tensor, capacity: Capacity | None) -> Tensor:
    suits = _strides_suit(x, capacity) and not x.data_ptr() & 15
    return x if suits else x.clone(memory_format=torch.contiguous_format)


def _strides_suit(x: Tensor, capacity: Capacity | None) -> bool:
    """Kernels load 16 bytes at a time, and the bulk copy engine takes no stride of zero."""
    strides = x.stride()
    if strides[-1] != 1 or 0 in strides or math.gcd(*strides[:-1]) % 8:
        return False
    # FA2 and PyTorch's flash kernel step from one tile of rows to the next in 32 bits.
    if strides[-3] * min(x.shape[-3] - 1, _LONGEST_TILE) >= 2**31:
        return False
    if capacity is None or capacity.span is None or x.is_contiguous():
        return True
    return sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True)) < capacity.span
