"""Turn prefix sums into the lengths and element offsets that cuDNN's packed graphs read.

cuDNN gives NaN for a query that sees no key, and leaves the gradients of an unpaired sequence unwritten. So
it is shown neither. Blind queries come first in their sequence: starting it later and making it shorter
leaves a bottom-right mask where it was. The tokens that it was not shown are filled in afterwards.
"""

from __future__ import annotations

import functools
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.cudnn.plans import KEY_SIDE, STARTS, Problem, Slot
from attn.spec.call import Call, Offsets
from attn.spec.lengths import may_read
from attn.torch_private import current_stream

_LAID_OUT = (Slot.Q, Slot.K, Slot.V, Slot.OUT, Slot.LSE)


class Sequences(NamedTuple):
    operands: dict[int, Tensor]
    # (tokens, 1), true for a token that cuDNN is not shown. None when it is shown all of them.
    hidden_q: Tensor | None
    hidden_kv: Tensor | None


def prepare(problem: Problem, call: Call, offsets: Offsets | None, tokens: tuple[int, int]) -> Sequences:
    """Every layer asks for the same, so lengths that are known on the host are converted once."""
    if call.extent.known and may_read(call.device):
        sums = None if offsets is None else (offsets.host_q, offsets.host_kv)
        kept = _kept(problem, call, sums, current_stream(call.device))
        if not kept:
            kept.append(convert(problem, call, offsets, tokens))
        return kept[0]
    return convert(problem, call, offsets, tokens)


@functools.lru_cache(maxsize=64)
def _kept(*key: object) -> list[Sequences]:
    return []


def convert(problem: Problem, call: Call, offsets: Offsets | None, tokens: tuple[int, int]) -> Sequences:
    """Reads nothing from the device. Without `offsets`, each row of a dense batch is one sequence."""
    cu_q, cu_kv = _prefix_sums(call, offsets)
    alike = call.extent.square  # then the keys share all that is made for the queries
    cu_q = _extended(cu_q, problem.batch + 1)
    cu_kv = cu_q if alike else _extended(cu_kv, problem.batch + 1)
    if problem.prefix_sums:
        operands: dict[int, Tensor] = {STARTS[s]: cu_kv if s in KEY_SIDE else cu_q for s in _LAID_OUT}
        return Sequences(operands | {Slot.LENGTHS_Q: cu_q, Slot.LENGTHS_KV: cu_kv}, None, None)

    lengths_q, starts_q = cu_q.diff(), cu_q.long()
    lengths_kv, starts_kv = (lengths_q, starts_q) if alike else (cu_kv.diff(), cu_kv.long())
    hidden_q = hidden_kv = None
    if _hides_tokens(call, offsets):
        paired = (lengths_q > 0) & (lengths_kv > 0)
        if call.right is not None:
            lengths_q = torch.minimum(lengths_q, lengths_kv + call.right)
        lengths_q, lengths_kv = lengths_q * paired, lengths_kv * paired
        starts_q, hidden_q = _last_tokens(starts_q, lengths_q, tokens[0])
        starts_kv, hidden_kv = _last_tokens(starts_kv, lengths_kv, tokens[1])
    operands = {Slot.LENGTHS_Q: lengths_q, Slot.LENGTHS_KV: lengths_kv}
    scaled = functools.cache(torch.mul)
    for slot in _LAID_OUT:
        operands[STARTS[slot]] = scaled(
            starts_kv if slot in KEY_SIDE else starts_q, problem.layout(slot)[1][2]
        )
    return Sequences(operands, hidden_q, hidden_kv)


def _prefix_sums(call: Call, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        return offsets.cu_q, offsets.cu_kv
    rows = torch.arange(call.extent.batch + 1, dtype=torch.int32, device=call.device)
    return rows * call.extent.max_q, rows * call.extent.max_kv


def _extended(cu: Tensor, size: int) -> Tensor:
    """Empty sequences fill the batch up to its bucket."""
    return cu if len(cu) == size else torch.cat([cu, cu[-1:].expand(size - len(cu))])


def _hides_tokens(call: Call, offsets: Offsets | None) -> bool:
    if not call.has_blind_rows or offsets is None or offsets.host_q is None or offsets.host_kv is None:
        return call.has_blind_rows
    if call.right is not None and call.extent.surplus_q > call.right:
        return True
    spans = zip(pairwise(offsets.host_q), pairwise(offsets.host_kv), strict=True)
    return any((q[0] == q[1]) != (kv[0] == kv[1]) for q, kv in spans)


def _last_tokens(cu: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Where the last `lengths` tokens of each sequence start, and which tokens are not among them."""
    starts = torch.cat([cu[1:] - lengths, cu[-1:]])
    token = torch.arange(tokens, device=cu.device)
    sequence = torch.searchsorted(cu[1:], token, right=True)
    hidden = (token < starts[sequence]) | (token >= cu[-1])
    return starts, hidden.view(-1, 1)
