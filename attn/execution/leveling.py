"""Keep the digits of scores and of the LSE beside a mask that adds a huge number to a whole row.

Padding by -1e9 does that. In float32, -1e9 + score is -1e9, and so is -1e9 + log(keys): from that LSE,
backward would give every key a weight of 1. Softmax ignores what a row has in common, its level. So the
kernels get the mask without it, backward gets their own LSE, and only the caller's LSE has it added again.
"""

from __future__ import annotations

import torch
from torch import Tensor

from attn.backends.base import Backend, Bound
from attn.backends.pytorch.sdpa import Sdpa
from attn.backends.pytorch.unfused import Unfused
from attn.execution import kernels
from attn.execution.sinks import add_sinks_
from attn.spec.call import Call, Offsets
from attn.spec.operands import Operands


def buffer(backend: Backend, operands: Operands, call: Call) -> Tensor | None:
    """For the rows' levels, if the call has any. The decoding kernel has no backward, and sees to its own."""
    mask = operands.attn_mask
    if mask is None or mask.dtype == torch.bool or not isinstance(backend, (Sdpa, Unfused)):
        return None
    dtype = torch.promote_types(mask.dtype, call.lse_dtype)
    return mask.new_zeros(*mask.shape[:2], call.extent.max_q, 1, dtype=dtype)


def forward(
    backend: Backend, operands: Operands, call: Call, offsets: Offsets | None, launch: Bound | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The results of `launch` or `kernels.forward`, with sinks, and the LSE that `kernels.backward` needs."""
    levels, sinks = buffer(backend, operands, call), operands.sinks
    if launch is None or levels is not None or (found := launch(operands, offsets)) is None:
        found = kernels.forward(backend, operands._replace(sinks=None), call, offsets, levels)
    out, leveled, seeds = found
    if levels is None or not call.needs_lse:
        if sinks is not None:
            out, leveled = add_sinks_(out, leveled, sinks)
        return out, leveled, seeds, leveled
    lse = (leveled + levels[..., 0]).to(call.lse_dtype)
    if sinks is not None:
        out, leveled = add_sinks_(out, leveled, sinks, levels[..., 0])
        lse = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    return out, lse, seeds, leveled
