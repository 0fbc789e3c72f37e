"""Join the parts of the rows that were cut, in their own order, so that a call's bits always repeat.

Each lane lists the row that runs on into it from the lane before, and lends that row its programs. So a row
in many parts gets many programs. The same launch asserts that the lengths and pages were in range.
"""

from __future__ import annotations

import triton
import triton.language as tl

from attn.backends import guards
from attn.backends.decoding import softmax
from attn.backends.launcher import wait_for_last_launch

CUT = tl.constexpr(4)  # int32s for each lane: the row, its first part, its number of parts, its first lane


@triton.jit
def workspace(parts, slots, results, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    """After the outputs of `slots` parts come their LSEs, their levels, and the list of cut rows."""
    count = slots.to(tl.int64) * results
    lses = parts + count * DIM
    return lses, lses + count, (lses + 2 * count).to(tl.pointer_type(tl.int32))


@triton.jit(
    do_not_specialize=["slots", "queries", "programs", "checks", "batch", "keys", "table_row", "pages"],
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
    programs: tl.int32,
    checks: tl.int32,
    batch: tl.int32,
    keys: tl.int32,
    table_row: tl.int64,
    pages: tl.int32,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LEVELED: tl.constexpr,
):
    """After the `checks` come the `programs` of each lane. Each loads `TILE` floats at a time."""
    program, results = tl.program_id(0) - checks, queries * HEADS
    lane = program // programs
    lses, levels, cuts = workspace(parts, slots, results, DIM)
    wait_for_last_launch()
    if used is not None:  # noqa: SIM102 - only this is known when compiling
        if program < 0:
            guards.assert_row(tl.program_id(0), used, table, batch, keys, table_row, pages, PAGE)
            return
    row = tl.load(cuts + lane * CUT).to(tl.int64)
    first_part = tl.load(cuts + lane * CUT + 1).to(tl.int64) * results
    count = tl.load(cuts + lane * CUT + 2)
    first_tile = program - (tl.load(cuts + lane * CUT + 3) + 1) * programs
    out, parts = out + row * results * DIM, parts + first_part * DIM
    lses, levels = lses + first_part, levels + first_part
    if lse is not None:
        lse += row * results
    for size in tl.static_range(4):  # a tile has 2, 8, 32 or 128 parts
        if (count > 4**size) & ((count <= 4 ** (size + 1)) | (size == 3)):
            _join_tiles(
                out,
                lse,
                parts,
                lses,
                levels,
                count,
                first_tile,
                (count - 1) * programs,
                queries,
                HEADS,
                DIM,
                WIDTH,
                TILE,
                2 * 4**size,
                LEVELED,
            )


@triton.jit
def _join_tiles(  # type: ignore[no-untyped-def]
    out,
    lse,
    parts,
    lses,
    levels,
    count,
    first_tile,
    tile_step,
    queries,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    LEVELED: tl.constexpr,
):
    """Of one row. A result is the output of one query and head."""
    COLUMNS: tl.constexpr = WIDTH if WIDTH * PARTS < TILE else TILE // PARTS
    RESULTS: tl.constexpr = TILE // PARTS // COLUMNS
    results, across = queries * HEADS, tl.cdiv(DIM, COLUMNS)
    for tile in range(first_tile, tl.cdiv(results, RESULTS) * across, tile_step):
        result = tile // across * RESULTS + tl.arange(0, RESULTS)
        column = tile % across * COLUMNS + tl.arange(0, COLUMNS)
        part, is_result = tl.arange(0, PARTS)[None, :], result < results
        at = result[:, None] + part * results
        level = tl.zeros((RESULTS,), tl.float32)
        if LEVELED:
            highest = tl.full((RESULTS, PARTS), -float("inf"), tl.float32)
            for first in range(0, count, PARTS):
                is_part = is_result[:, None] & (first + part < count)
                highest = tl.maximum(highest, tl.load(levels + first * results + at, is_part, -float("inf")))
            level = tl.max(highest, 1)
        peak = tl.full((RESULTS,), -float("inf"), tl.float32)
        weight = tl.zeros((RESULTS,), tl.float32)
        total = tl.zeros((RESULTS, COLUMNS), tl.float32)
        for first in range(0, count, PARTS):
            is_part, before = is_result[:, None] & (first + part < count), first * results
            is_element = is_part[:, :, None] & (column < DIM)[None, None, :]
            values = tl.load(parts + (before + at[:, :, None]) * DIM + column[None, None, :], is_element, 0.0)
            scores = tl.load(lses + before + at, is_part, -float("inf"))
            if LEVELED:
                scores += tl.where(is_part, tl.load(levels + before + at, is_part) - level[:, None], 0.0)
            peak, weight, kept, weights = softmax.step(peak, weight, scores, 1.0)
            total = total * kept[:, None] + tl.sum(values * weights[:, :, None], 1)
        total, its_lse = softmax.finish(total, weight, peak + level)
        is_element = is_result[:, None] & (column < DIM)[None, :]
        tl.store(out + result[:, None] * DIM + column[None, :], total, is_element)
        if lse is not None:
            tl.store(
                lse + result % HEADS * queries + result // HEADS, its_lse, is_result & (tile % across == 0)
            )
