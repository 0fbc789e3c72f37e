"""One kind of layer in a step: all that is decided about its call, and how that runs under autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn import torch_private
from attn.backends.base import Backend, Bound
from attn.execution import kernels, leveling
from attn.execution.derivatives import first_order
from attn.execution.padding import Padding
from attn.execution.sinks import sinks_gradient
from attn.selection import dispatch
from attn.spec.call import Call, Offsets
from attn.spec.operands import Operands

_MOST_LAYOUTS = 64  # for one plan


class Layer(NamedTuple):
    plan: dispatch.Plan
    offsets: Offsets | None = None
    padding: Padding | None = None  # taken out before the kernel, and put back after it
    used_kv: Tensor | None = None  # with `block_table`, for a cache that is read in place
    block_table: Tensor | None = None
    checks: tuple[Callable[[], object], ...] = ()  # of lengths where they lie, before each launch
    finish_check: Callable[[], None] | None = None  # on the host, once the kernel is launched
    is_reusable: bool = False  # it holds no copy of values that the caller may change
    launch: Bound | None = None

    def bound(self, operands: Operands) -> Layer:
        """With its launch, for tensors of these sizes and strides. That serves later steps too."""
        backend, launches = self.plan.backend, self.plan.launches
        if backend is None or self.padding is not None:
            return self
        operands = self.for_kernel(operands)
        layouts = [(x.shape, x.stride()) for x in operands if x is not None]
        key = (operands.q.is_cuda and torch_private.current_device(), *layouts)
        try:
            launch = launches[key]  # None if these tensors have no single launch
        except KeyError:
            if len(launches) >= _MOST_LAYOUTS:
                launches.clear()
            launch = launches[key] = kernels.bind(backend, operands, self.plan.call)
        return self._replace(launch=launch)

    def run(self, operands: Operands, needs_lse: bool) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""
        backend = dispatch.announce(self.plan)
        for check in self.checks:
            check()
        call, offsets, operands = self.plan.call, self.offsets, self.for_kernel(operands)
        if call.needs_grad:
            out, lse = _Attention.apply(backend, call, _copied(offsets), self.launch, *operands)
        else:
            out, lse, _, _ = leveling.forward(backend, operands, call, offsets, self.launch)
        if self.finish_check is not None:
            self.finish_check()
        return (out, lse) if self.padding is None else self.padding.restore(out, lse, needs_lse)

    def for_kernel(self, operands: Operands) -> Operands:
        if self.used_kv is not None:
            return Operands(*operands[:3], self.used_kv, self.block_table, *operands[5:])
        return operands if self.padding is None else self.padding.remove(operands)


def _copied(offsets: Offsets | None) -> Offsets | None:
    """The caller may fill its own tensors with the next batch before backward."""
    if offsets is None or not offsets.extent.bounded:
        return offsets
    cu_q = offsets.cu_q.clone()
    return offsets._replace(cu_q=cu_q, cu_kv=cu_q if offsets.extent.square else offsets.cu_kv.clone())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, call: Call, offsets: Offsets | None, launch: Any, *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        out, lse, seeds, leveled = leveling.forward(backend, Operands(*tensors), call, offsets, launch)
        ctx.plan = backend, call, offsets
        ctx.save_for_backward(out, lse, seeds, None if leveled is lse else leveled, *tensors)
        ctx.set_materialize_grads(False)
        if not call.lse_grad:
            ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        backend, call, offsets = ctx.plan
        out, lse, seeds, leveled, *tensors = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        operands = Operands(*tensors)

        def gradients() -> tuple[Tensor | None, ...]:
            saved = out, lse if leveled is None else leveled, seeds
            dmask = kernels.mask_gradient_buffer(operands, call)
            levels = leveling.buffer(backend, operands, call)
            dq, dk, dv = kernels.backward(backend, dout, operands, saved, call, offsets, dlse, dmask, levels)
            dsinks = None
            if operands.sinks is not None and operands.sinks.requires_grad:
                dsinks = sinks_gradient(operands.sinks, dout, out, lse, dlse, offsets and offsets.cu_q)
            return None, None, None, None, *Operands(dq, dk, dv, sinks=dsinks, attn_mask=dmask)

        return first_order(gradients, out, dout, dlse)
