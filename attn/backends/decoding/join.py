"""Join the parts of the rows that were cut, in their own order, so that a call's bits always repeat."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attn.backends.decoding import softmax

CUT = tl.constexpr(4)  # int32s for each cut row: the row, its first part, and its number of parts


@triton.jit
def workspace(parts, slots, results, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    """After the outputs of `slots` parts come their LSEs, their levels, and the list of cut rows."""
    count = slots.to(tl.int64) * results
    lses = parts + count * DIM
    return lses, lses + count, (lses + 2 * count).to(tl.pointer_type(tl.int32))


@triton.jit(do_not_specialize=["slots", "queries"])
def join(  # type: ignore[no-untyped-def]
    out,
    lse,
    parts,
    slots: tl.int32,
    queries: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    JOINED: tl.constexpr,
    LEVELED: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """A program serves one query and head of one cut row, and takes `JOINED` parts at a time."""
    results = queries * HEADS
    place, result = tl.program_id(0) // results, tl.program_id(0) % results
    lses, levels, cuts = workspace(parts, slots, results, DIM)
    if OVERLAPS:
        gdc_wait()
    row = tl.load(cuts + place * CUT).to(tl.int64)
    first_slot = tl.load(cuts + place * CUT + 1).to(tl.int64)
    count = tl.load(cuts + place * CUT + 2)
    if count > 1:
        level = 0.0
        if LEVELED:
            level = -float("inf")
            for first in range(0, count, JOINED):
                part = first + tl.arange(0, JOINED)
                some = tl.load(levels + (first_slot + part) * results + result, part < count, -float("inf"))
                level = tl.maximum(level, tl.max(some))
        peak = tl.full((1,), -float("inf"), tl.float32)
        weight = tl.zeros((1,), tl.float32)
        total = tl.zeros((JOINED, WIDTH), tl.float32)
        column = tl.arange(0, WIDTH)[None, :]
        for first in range(0, count, JOINED):
            part = first + tl.arange(0, JOINED)
            at, is_part = (first_slot + part) * results + result, part < count
            values = tl.load(parts + at[:, None] * DIM + column, is_part[:, None] & (column < DIM), 0.0)
            scores = tl.load(lses + at, is_part, -float("inf"))
            if LEVELED:
                scores += tl.load(levels + at, is_part, level) - level
            peak, weight, kept, weights = softmax.step(peak, weight, scores[None, :])
            total = total * kept[:, None] + values * tl.trans(weights)
        one = tl.arange(0, 1)
        out_row = row * results + result + one
        lse_row = (row * HEADS + result % HEADS) * queries + result // HEADS + one
        joined = tl.sum(total, 0)[None, :]
        softmax.store(out, out_row, lse, lse_row, one == 0, joined, weight, peak + level, DIM, WIDTH)
