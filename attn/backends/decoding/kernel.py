"""Attention of a few queries over a cache, in Triton. A key that none sees is never loaded, and may be NaN.

Every number has a declared type and is not specialized on, so one compiled kernel serves any lengths and
strides. The strides of q, k and v count vectors of 8 elements, which lets the compiler load 16 bytes at once.

It keeps wrong lengths and pages within the cache, and leaves it to `join` to assert. An assertion is a call
of a function, and in a kernel that holds one, Hopper's assembler waits for each step of every matrix product.
"""

from __future__ import annotations

import triton
import triton.language as tl

from attn.backends.decoding import join, schedule, softmax
from attn.backends.launcher import wait_for_last_launch

_STRIDES = ("q_row", "q_query", "q_head", "k_row", "k_key", "k_head", "v_row", "v_key", "v_head")
_OTHER_STRIDES = ("mask_row", "mask_head", "mask_key", "table_row")
_SIZES = ("pages", "batch", "queries", "keys", "left", "right", "lanes", "turns")


@triton.jit(
    do_not_specialize=[*_STRIDES, *_OTHER_STRIDES, *_SIZES],
    do_not_specialize_on_alignment=["used", "table", "mask"],
)
def attend(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    out,
    lse,
    used,
    table,
    mask,
    parts,
    q_row: tl.int64,
    q_query: tl.int64,
    q_head: tl.int64,
    k_row: tl.int64,
    k_key: tl.int32,
    k_head: tl.int64,
    v_row: tl.int64,
    v_key: tl.int32,
    v_head: tl.int64,
    mask_row: tl.int64,
    mask_head: tl.int64,
    mask_key: tl.int64,
    table_row: tl.int64,
    pages: tl.int32,
    batch: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    left: tl.int32,
    right: tl.int32,
    lanes: tl.int32,
    turns: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    DIM_QK: tl.constexpr,
    DIM_V: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH_QK: tl.constexpr,
    WIDTH_V: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ALIGNED: tl.constexpr,
    LOWEST: tl.constexpr,
    CAPPED: tl.constexpr,
    SEVERAL: tl.constexpr,
):
    """A program serves up to `SHARED` pairs of a query and a head, of one key head, over its lane's keys.

    With `turns`, each row has that many lanes, which take its blocks in turn: so they have equal work
    wherever a mask's visible keys lie. Without, `schedule` shares the keys out by the rows' lengths.
    A part's scores leave out the highest entry of its additive mask, its level, which might swallow them.
    """
    if not SEVERAL:
        queries = 1  # so that the compiler knows it
    tiles = tl.cdiv(queries * GROUP, SHARED)
    programs = HEADS // GROUP * tiles  # of a lane
    lane, in_lane = tl.program_id(0) // programs, tl.program_id(0) % programs
    key_head, first_pair = in_lane // tiles, in_lane % tiles * SHARED
    pair = first_pair + tl.arange(0, ROWS)
    is_pair = (tl.arange(0, ROWS) < SHARED) & (pair < queries * GROUP)
    query, head = pair // GROUP, key_head * GROUP + pair % GROUP
    of_qk, of_v = tl.arange(0, WIDTH_QK)[None, :], tl.arange(0, WIDTH_V)[None, :]
    q += (query * q_query + head * q_head)[:, None] * 8 + of_qk
    k += key_head * k_head * 8
    v += key_head * v_head * 8
    reach, results = left + queries, queries * HEADS
    lses, levels, cuts = join.workspace(parts, lanes + tl.minimum(batch, lanes), results, DIM_V)
    unit = 1.0 if CAPPED or LOWEST is not None else scale  # of the scores: where it can, the scale waits
    wait_for_last_launch()

    if turns > 0:
        share, row, row_begins = 1, lane // turns, lane // turns * turns
    else:
        share, row, row_begins = schedule.find_share(used, batch, keys, reach, lane, lanes, BLOCK)
    lists_cuts = (in_lane == 0) & (turns != 1)
    if lists_cuts & ((row >= batch) | (row_begins == lane * share)):
        tl.store(cuts + lane * join.CUT + 2, 0)

    # Few lanes have many rows, and what the compiler would work out ahead for all of them spills.
    while tl.condition((row < batch) & (row_begins < (lane + 1) * share), disable_licm=True):
        wide_row = row.to(tl.int64)
        its_q = tl.load(q + wide_row * q_row * 8, is_pair[:, None] & (of_qk < DIM_QK), 0.0)
        length = keys
        if used is not None:
            length = schedule.within(tl.load(used + row), keys)
        earliest = tl.maximum(length - reach, 0)
        # No `if` here: Triton 3.5 cannot compile a loop whose bounds come from one.
        cost = tl.where(turns > 0, turns, schedule.cost(length, reach, BLOCK))
        first_block = lane * share - row_begins - tl.where(turns > 0, 0, schedule.ROW_COST)
        start, step = earliest + tl.maximum(first_block, 0) * BLOCK, tl.maximum(turns, 1) * BLOCK
        share_ends = earliest + tl.minimum(first_block + share, cost) * BLOCK
        stop = tl.where(turns > 0, length, tl.minimum(share_ends, length))
        level, its_mask = 0.0, mask
        if mask is not None:
            its_mask = mask + wide_row * mask_row + (key_head * GROUP + first_pair) * mask_head
            start, stop, level = _visible_span(its_mask, mask_key, start, stop, step, BLOCK, LOWEST)
        position = length - queries + query
        its_start, its_stop = start, stop  # for each query
        common_start, common_stop = start, stop  # for all of them
        if SEVERAL:
            its_start, its_stop = tl.maximum(position - left, start), tl.minimum(position + right + 1, stop)
            common_start, common_stop = length - 1 - left, tl.minimum(length - queries + right + 1, stop)

        peak = tl.full((ROWS,), -float("inf"), tl.float32)
        weight = tl.zeros((ROWS,), tl.float32)
        total = tl.zeros((ROWS, WIDTH_V), tl.float32)
        for block in range(start, stop, step):
            key = block + tl.arange(0, BLOCK)
            seen = _is_seen(its_mask, mask_key, key, stop, LOWEST)
            page = wide_row  # without a table, each row is one page
            if table is not None:
                named = _pages_of(table + wide_row * table_row, block, stop, PAGE, BLOCK, ALIGNED)
                page = tl.minimum(named, (pages - 1).to(tl.uint32)).to(tl.int64)
            at_k = _addresses(k, page * k_row, k_key, block, of_qk, PAGE, BLOCK, ALIGNED)
            at_v = _addresses(v, page * v_row, v_key, block, of_v, PAGE, BLOCK, ALIGNED)
            its_k = tl.load(at_k, seen[:, None] & (of_qk < DIM_QK), 0.0)
            its_v = tl.load(at_v, seen[:, None] & (of_v < DIM_V), 0.0)
            tile_q = its_q
            if ROWS == 16 and not SEVERAL:
                # Always its_q. So the first keys are asked for before it has come.
                tile_q = tl.where(block >= 0, its_q, 0.0)
            scores = tl.dot(tile_q, tl.trans(its_k))
            if CAPPED:
                scores = softcap * softmax.tanh(scores * (scale / softcap))
            elif LOWEST is not None:
                scores *= scale
            if LOWEST is not None:
                scores += tl.load(its_mask + key * mask_key, seen, 0.0).to(tl.float32)[None, :] - level
            if SEVERAL:
                if (block < common_start) | (block + BLOCK > common_stop):
                    is_visible = (key[None, :] >= its_start[:, None]) & (key[None, :] < its_stop[:, None])
                    scores = tl.where(is_visible, scores, -float("inf"))
            else:
                scores = tl.where(seen[None, :], scores, -float("inf"))
            peak, weight, kept, weights = softmax.step(peak, weight, scores, unit)
            total = tl.dot(weights.to(its_v.dtype), its_v, total * kept[:, None])
        # Keys were seen and none has weight, so the input is infinite.
        weight = tl.where((weight == 0) & (its_start < its_stop), float("nan"), weight)

        first_lane = row_begins // share
        count = (row_begins + cost - 1) // share - first_lane + 1
        place = tl.where(batch <= lanes, row, first_lane)
        result = query * HEADS + head
        total, its_lse = softmax.finish(total, weight, peak * unit)
        is_element = is_pair[:, None] & (of_v < DIM_V)
        if count == 1:
            tl.store(out + wide_row * results * DIM_V + (result[:, None] * DIM_V + of_v), total, is_element)
            if lse is not None:
                tl.store(lse + wide_row * results + (head * queries + query), its_lse + level, is_pair)
        else:
            # From one cut row to the next the lane never falls and the place rises, so no two parts meet.
            part = (lane + place).to(tl.int64) * results
            tl.store(parts + part * DIM_V + (result[:, None] * DIM_V + of_v), total, is_element)
            tl.store(lses + part + result, its_lse, is_pair)
            if LOWEST is not None:
                tl.store(levels + part + result, level, is_pair)
        if lists_cuts & (lane > first_lane):
            tl.store(cuts + lane * join.CUT, row)
            tl.store(cuts + lane * join.CUT + 1, first_lane + place)
            tl.store(cuts + lane * join.CUT + 2, count)
            tl.store(cuts + lane * join.CUT + 3, first_lane)
        row, row_begins = row + 1, row_begins + cost


@triton.jit
def _pages_of(table, block, stop, PAGE: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    """A column of one page, or of one for each key. They are unsigned, so a negative one is too high."""
    if not ALIGNED:
        key = block + tl.arange(0, BLOCK)[:, None]
        pages = tl.load(table + key.to(tl.uint32) // PAGE, key < stop, 0)
    elif PAGE >= BLOCK:
        pages = tl.load(table + block // PAGE) + tl.zeros((1, 1), tl.int32)
    else:
        entry = block // PAGE + tl.arange(0, BLOCK // PAGE)
        named = tl.load(table + entry, entry * PAGE < stop, 0)
        pages = tl.reshape(tl.broadcast_to(named[:, None], (BLOCK // PAGE, PAGE)), (BLOCK, 1))
    return pages.to(tl.uint32)


@triton.jit
def _addresses(  # type: ignore[no-untyped-def]
    cache, page, stride, block, column, PAGE: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
):
    """Of a block's elements. Where blocks and pages are aligned, those within a block never change."""
    key = tl.arange(0, BLOCK)[:, None]
    if not ALIGNED:
        at = cache + (page + ((block + key) % PAGE).to(tl.int64) * stride) * 8 + column
    else:
        if PAGE > 0:
            block, key = block % PAGE if PAGE > BLOCK else block * 0, key % PAGE
        at = cache + (page + tl.cast(block, tl.int64) * stride) * 8 + (key * stride * 8 + column)
    return at


@triton.jit
def _is_seen(mask, mask_key, key, stop, LOWEST: tl.constexpr):  # type: ignore[no-untyped-def]
    """`LOWEST` is None for a boolean mask. An additive one hides a key by that number, or a lower one."""
    seen = key < stop
    if LOWEST is not None:
        seen &= ~(tl.load(mask + key * mask_key, seen, 0.0).to(tl.float32) <= LOWEST)  # NaN hides nothing
    elif mask is not None:
        seen = tl.load(mask + key * mask_key, seen, 0) != 0
    return seen


@triton.jit
def _visible_span(  # type: ignore[no-untyped-def]
    mask, mask_key, start, stop, step, BLOCK: tl.constexpr, LOWEST: tl.constexpr
):
    """Without a part's empty blocks at either end: left padding, or the unused part of a static cache.

    Also gives the part's level.
    """
    highest = tl.zeros((32, BLOCK), tl.float32)
    if LOWEST is not None:
        highest += LOWEST
    first, last = tl.full((32, BLOCK), stop, tl.int32), tl.zeros((32, BLOCK), tl.int32)
    for blocks in range(start, stop, 32 * step):
        key = blocks + tl.arange(0, 32)[:, None] * step + tl.arange(0, BLOCK)[None, :]
        seen = _is_seen(mask, mask_key, key, stop, LOWEST)
        first, last = tl.where(seen, tl.minimum(first, key), first), tl.where(seen, key + 1, last)
        if LOWEST is not None:
            highest = tl.maximum(highest, tl.load(mask + key * mask_key, seen, LOWEST).to(tl.float32))
    level = 0.0
    if LOWEST is not None:
        level = tl.max(highest)
    return start + tl.maximum(tl.min(first) - start, 0) // step * step, tl.max(last), level
