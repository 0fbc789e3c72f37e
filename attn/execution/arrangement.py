"""Decide how a call with lengths reaches a kernel. Runs none."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from attn.errors import caller_level
from attn.execution.padding import Padding, place
from attn.selection import dispatch
from attn.spec.call import Call, Offsets
from attn.spec.lengths import Lengths, Packing, as_packing
from attn.spec.operands import Operands
from attn.spec.options import Options


class Arrangement(NamedTuple):
    plan: dispatch.Plan
    operands: Operands
    offsets: Offsets | None
    padding: Padding | None  # to be taken out before the kernel, and put back after it


def arrange(
    operands: Operands, options: Options, lengths: Lengths, needs_lse: bool, forced: str | None
) -> Arrangement:
    packing = as_packing(lengths, operands.q.device)
    offsets, padding = place(packing, operands.q, operands.k)
    plan = dispatch.plan_for(operands, options, offsets and offsets.extent, needs_lse, forced)
    if padding is not None:
        _warn_of_one_padded_side(packing, operands, plan.call)
    return Arrangement(plan, operands, offsets, padding)


def _warn_of_one_padded_side(packing: Packing, operands: Operands, call: Call) -> None:
    """Self-attention with one side's lengths left out is well defined, and never what was meant."""
    if operands.q.dim() == 3 or operands.q.shape[1] != operands.k.shape[1]:
        return
    if packing.kv is None:
        given, missing, effect = "seqlens_q", "seqlens_kv", "queries see the keys in the padding"
    elif packing.q is None and (call.causal or call.windowed):
        given, missing, effect = "seqlens_kv", "seqlens_q", "the mask is shifted by the padding"
    else:
        return
    warnings.warn(
        f"{given} is given without {missing}, so that side counts as unpadded and {effect}. "
        f"Pass {missing} too: for self-attention, the same lengths",
        stacklevel=caller_level(),
    )
