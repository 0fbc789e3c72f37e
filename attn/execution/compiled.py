"""The part of a call that torch.compile traces. The rest lies behind the operators of `attn.library`."""

from __future__ import annotations

from torch import Tensor

from attn.execution.arrangement import cache_lengths
from attn.execution.checking import checked_packing
from attn.execution.padding import place
from attn.spec.call import Extent, Offsets
from attn.spec.lengths import Lengths
from attn.spec.operands import Operands, check_agreement
from attn.spec.options import Options


def attend(
    operands: Operands, options: Options, lengths: Lengths | None, needs_lse: bool, forced: str | None
) -> tuple[Tensor, Tensor]:
    from attn import library  # registering operators takes time that eager programs need not spend

    check_agreement(operands.metadata(), paged=operands.block_table is not None)
    needs_grad = operands.needs_grad()
    offsets = padding = longest = None
    if lengths is not None:
        packing = checked_packing(lengths, operands)
        if (cache := cache_lengths(packing, operands, options)) is not None:
            operands = operands._replace(used_kv=cache.used_kv)
            longest = operands.room() if cache.max_kv is None else cache.max_kv
            if cache.cu_q is not None:
                max_q = operands.q.shape[0] if cache.max_q is None else cache.max_q
                extent = Extent.of_cache(cache.used_kv.shape[0], max_q, longest, packed=True)
                offsets = Offsets(cache.cu_q, cache.cu_q, None, None, extent)
        else:
            offsets, padding = place(packing, operands)
    if padding is not None:
        operands = padding.remove(operands)
    out, lse = library.attend(
        *operands[:3], options, offsets, needs_grad, forced, longest, **operands.optional()
    )
    return (out, lse) if padding is None else padding.restore(out, lse, needs_lse)
