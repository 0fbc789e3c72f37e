"""The part of a call that torch.compile traces. The rest lies behind the operators of `attn.library`."""

from __future__ import annotations

from torch import Tensor

from attn.execution.padding import place
from attn.spec.lengths import Lengths, as_packing
from attn.spec.operands import Operands, check_agreement
from attn.spec.options import Options


def attend(
    operands: Operands, options: Options, lengths: Lengths | None, needs_lse: bool, forced: str | None
) -> tuple[Tensor, Tensor]:
    from attn import library  # registering operators takes time that eager programs need not spend

    check_agreement(operands.metadata)
    needs_grad = operands.needs_grad
    offsets = padding = None
    if lengths is not None:
        offsets, padding = place(as_packing(lengths, operands.q.device), operands.q, operands.k)
    if padding is not None:
        operands = padding.remove(operands)
    out, lse = library.attend(*operands[:3], options, offsets, needs_grad, forced, **operands.optional)
    return (out, lse) if padding is None else padding.restore(out, lse, needs_lse)
