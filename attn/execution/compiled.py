"""The part of a call that torch.compile traces. The rest lies behind the operators of `attn.library`."""

from __future__ import annotations

import torch
from torch import Tensor

from attn.execution.arrangement import cache_lengths, may_be_cache
from attn.execution.padding import place
from attn.spec.lengths import Lengths, as_packing, check_fit
from attn.spec.operands import Operands, check_agreement
from attn.spec.options import Options


def attend(
    operands: Operands, options: Options, lengths: Lengths | None, needs_lse: bool, forced: str | None
) -> tuple[Tensor, Tensor]:
    from attn import library  # registering operators takes time that eager programs need not spend

    check_agreement(operands.metadata)
    needs_grad = operands.needs_grad
    offsets = padding = None
    longest = None
    if lengths is not None:
        q, k = operands.q, operands.k
        packing = as_packing(lengths, q.device)
        check_fit(packing, q, k)
        used = cache_lengths(packing, q, k) if may_be_cache(operands, options) else None
        # Comparing the two lengths would constrain an exported program. The operator serves either way.
        if (
            used is not None
            and packing.kv is not None
            and (torch.compiler.is_exporting() or q.shape[1] < k.shape[1])
        ):
            operands, longest = Operands(q, k, operands.v, used), packing.kv.longest
        else:
            offsets, padding = place(packing, q, k)
    if padding is not None:
        operands = padding.remove(operands)
    out, lse = library.attend(
        *operands[:3], options, offsets, needs_grad, forced, longest, **operands.optional
    )
    return (out, lse) if padding is None else padding.restore(out, lse, needs_lse)
