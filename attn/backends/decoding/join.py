"""Join the parts of the rows that were cut, in their own order, so that a call's bits always repeat.

The same launch asserts that the lengths and pages were in range.
"""

from __future__ import annotations

import triton
import triton.language as tl

from attn.backends import guards
from attn.backends.decoding import softmax
from attn.backends.launcher import wait_for_last_launch

CUT = tl.constexpr(4)  # int32s for each cut row: the row, its first part, and its number of parts


@triton.jit
def workspace(parts, slots, results, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    """After the outputs of `slots` parts come their LSEs, their levels, and the list of cut rows."""
    count = slots.to(tl.int64) * results
    lses = parts + count * DIM
    return lses, lses + count, (lses + 2 * count).to(tl.pointer_type(tl.int32))


@triton.jit(
    do_not_specialize=["slots", "queries", "checks", "batch", "keys", "table_row", "pages"],
    do_not_specialize_on_alignment=["used", "table"],
)
def join(  # type: ignore[no-untyped-def]
    out,
    lse,
    parts,
    used,
    table,
    slots: tl.int32,
    queries: tl.int32,
    checks: tl.int32,
    batch: tl.int32,
    keys: tl.int32,
    table_row: tl.int64,
    pages: tl.int32,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    JOINED: tl.constexpr,
    LEVELED: tl.constexpr,
):
    """After the `checks`, a program serves one query and head of one cut row, `JOINED` parts at a time."""
    program, results = tl.program_id(0) - checks, queries * HEADS
    place, result = program // results, program % results
    lses, levels, cuts = workspace(parts, slots, results, DIM)
    wait_for_last_launch()
    if used is not None:  # noqa: SIM102 - only this is known when compiling
        if program < 0:
            guards.assert_row(tl.program_id(0), used, table, batch, keys, table_row, pages, PAGE)
            return
    row = tl.load(cuts + place * CUT).to(tl.int64)
    first_part = tl.load(cuts + place * CUT + 1).to(tl.int64) * results + result
    count = tl.load(cuts + place * CUT + 2)
    if count > 1:
        some, column = tl.arange(0, JOINED), tl.arange(0, WIDTH)[None, :]
        level = 0.0
        if LEVELED:
            level = -float("inf")
            for first in range(0, count, JOINED):
                at = first_part + (first + some) * results
                level = tl.maximum(level, tl.max(tl.load(levels + at, first + some < count, -float("inf"))))
        peak = tl.full((1,), -float("inf"), tl.float32)
        weight = tl.zeros((1,), tl.float32)
        total = tl.zeros((1, WIDTH), tl.float32)
        for first in range(0, count, JOINED):
            at, is_part = first_part + first * results, some < count - first
            is_element = is_part[:, None] & (column < DIM)
            values = tl.load(parts + at * DIM + (some[:, None] * results * DIM + column), is_element, 0.0)
            scores = tl.load(lses + at + some * results, is_part, -float("inf"))
            if LEVELED:
                scores += tl.load(levels + at + some * results, is_part, level) - level
            peak, weight, kept, weights = softmax.step(peak, weight, scores[None, :], 1.0)
            total = total * kept[:, None] + tl.sum(values * tl.trans(weights), 0)[None, :]
        total, its_lse = softmax.finish(total, weight, peak + level)
        tl.store(out + (row * results + result) * DIM + column, total, column < DIM)
        if lse is not None:
            query, head = result // HEADS, result % HEADS
            tl.store(lse + row * results + head * queries + query + tl.arange(0, 1), its_lse)
