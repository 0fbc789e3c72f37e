"""An eager call: arrange its lengths, find its plan, and run that under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Backend
from attn.execution import kernels, leveling
from attn.execution.arrangement import arrange
from attn.execution.derivatives import first_order
from attn.execution.sinks import sinks_gradient
from attn.selection import dispatch
from attn.spec.call import Call, Offsets
from attn.spec.lengths import Lengths
from attn.spec.operands import Operands
from attn.spec.options import Options


def attend(
    operands: Operands, options: Options, lengths: Lengths | None, needs_lse: bool, forced: str | None
) -> tuple[Tensor, Tensor]:
    if lengths is None:
        plan = dispatch.plan_for(operands, options, None, needs_lse, forced)
        backend = dispatch.announce(plan)
        if plan.launch is not None:  # a tiny call on a CPU takes a quarter longer without this
            return plan.launch(operands.q, operands.k, operands.v, None)[:2]
        return run(backend, operands, plan.call, None)
    plan, operands, offsets, padding, finish_check = arrange(operands, options, lengths, needs_lse, forced)
    backend = dispatch.announce(plan)
    if padding is not None:
        return padding.restore(*run(backend, padding.remove(operands), plan.call, offsets), needs_lse)
    result = run(backend, operands, plan.call, offsets)
    if finish_check is not None:
        finish_check()
    return result


def run(backend: Backend, operands: Operands, call: Call, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    if call.needs_grad:
        return _Attention.apply(backend, call, offsets, *operands)  # type: ignore[no-any-return]
    forward = kernels.forward if operands.attn_mask is None else leveling.forward
    return forward(backend, operands, call, offsets)[:2]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, call: Call, offsets: Offsets | None, *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        out, lse, seeds, leveled = leveling.forward(backend, Operands(*tensors), call, offsets)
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
            return None, None, None, *Operands(dq, dk, dv, sinks=dsinks, attn_mask=dmask)

        return first_order(gradients, out, dout, dlse)
