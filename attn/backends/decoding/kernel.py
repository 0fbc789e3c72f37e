"""Attention of one query over a cache, in Triton. A hidden key is never loaded, so it may hold anything.

Every number has a declared type and is not specialized on, so one compiled kernel serves any lengths and
strides. The strides of q, k and v count vectors of 8 elements, which lets the compiler load 16 bytes at once.
"""

from __future__ import annotations

import triton
import triton.language as tl

_STRIDES = ("q_row", "q_head", "k_row", "k_key", "k_head", "v_row", "v_key", "v_head")
_MASK_STRIDES = ("mask_row", "mask_head", "mask_key")
# Triton keeps assertions only when debugging, which by default also checks every sum for overflow.
ASSERTING = {"debug": True, "sanitize_overflow": False}


@triton.jit(
    do_not_specialize=[*_STRIDES, *_MASK_STRIDES, "table_row", "pages", "keys", "reach"],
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
    finished,
    q_row: tl.int64,
    q_head: tl.int64,
    k_row: tl.int64,
    k_key: tl.int64,
    k_head: tl.int64,
    v_row: tl.int64,
    v_key: tl.int64,
    v_head: tl.int64,
    mask_row: tl.int64,
    mask_head: tl.int64,
    mask_key: tl.int64,
    table_row: tl.int64,
    pages: tl.int64,
    keys: tl.int32,
    reach: tl.int32,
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
    BLOCK_IN_PAGE: tl.constexpr,
    LOWEST: tl.constexpr,
    CAPPED: tl.constexpr,
    JOINED: tl.constexpr,
    JOINED_ROWS: tl.constexpr,
):
    """A program serves up to `SHARED` query heads of one group, over one split of the last `reach` live keys.

    The splits take blocks of keys in turn, so they have equal work wherever the visible keys lie.
    Each leaves its result in `parts` and counts itself in `finished`. The last joins them and clears that.
    A split's scores leave out the highest entry of its additive mask, its level, which might swallow them.
    """
    by_group: tl.constexpr = (GROUP + SHARED - 1) // SHARED  # programs
    in_group = tl.program_id(0) % by_group * SHARED
    first_head = (tl.program_id(0) // by_group).to(tl.int64) * GROUP + in_group
    count = tl.minimum(GROUP - in_group, SHARED)
    row, head = first_head // HEADS, first_head % HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    stop = keys
    if used is not None:
        stop = tl.load(used + row)
        tl.device_assert((stop >= 0) & (stop <= keys), "attn: seqlens_kv is out of range")
        stop = tl.minimum(stop, keys)
    if table is not None:  # noqa: SIM102  # settled when it is compiled
        if (head == 0) & (split == 0):
            assert_pages(table + row * table_row, tl.cdiv(stop, PAGE), pages)
    start, step = tl.maximum(stop - reach, 0) + split * BLOCK, splits * BLOCK
    level = 0.0
    if mask is not None:
        mask += row * mask_row + head * mask_head
        start, stop, level = _visible_span(mask, mask_key, start, stop, step, BLOCK, LOWEST)

    heads, of_qk, of_v = tl.arange(0, ROWS), tl.arange(0, WIDTH_QK)[None, :], tl.arange(0, WIDTH_V)[None, :]
    is_head = heads < count
    q += (row * q_row + (head + heads[:, None]) * q_head) * 8 + of_qk
    query = tl.load(q, is_head[:, None] & (of_qk < DIM_QK), 0.0)
    k += head // GROUP * k_head * 8
    v += head // GROUP * v_head * 8

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDTH_V), tl.float32)
    for block in range(start, stop, step):
        key = block + tl.arange(0, BLOCK)
        seen = _is_seen(mask, mask_key, key, stop, LOWEST)
        page, slot = row, key[:, None]  # without a table, each row is one page
        if BLOCK_IN_PAGE:
            page = tl.load(table + row * table_row + block // PAGE)
            slot = block % PAGE + tl.arange(0, BLOCK)[:, None]
        elif table is not None:
            page, slot = tl.load(table + row * table_row + key // PAGE, seen, 0)[:, None], slot % PAGE
        its_k = tl.load(k + (page * k_row + slot * k_key) * 8 + of_qk, seen[:, None] & (of_qk < DIM_QK), 0.0)
        its_v = tl.load(v + (page * v_row + slot * v_key) * 8 + of_v, seen[:, None] & (of_v < DIM_V), 0.0)
        scores = tl.dot(query, tl.trans(its_k)) * scale
        if CAPPED:
            scores = softcap * _tanh(scores / softcap)
        if LOWEST is not None:
            scores += tl.load(mask + key * mask_key, seen, 0.0).to(tl.float32)[None, :] - level
        scores = tl.where(seen[None, :], scores, -float("inf"))
        peak, weight, kept, weights = _softmax_step(peak, weight, scores)
        total = tl.dot(weights.to(its_v.dtype), its_v, total * kept[:, None])
    # Keys were seen and none has weight, so the input is infinite.
    weight = tl.where((weight == 0) & (start < stop), float("nan"), weight)

    if splits == 1:
        _store(out, lse, first_head + heads, is_head, total, weight, peak + level, DIM_V, WIDTH_V)
    else:
        count_of_parts = (tl.num_programs(0) // by_group).to(tl.int64) * GROUP * splits
        lses = parts + count_of_parts * DIM_V
        levels = lses + count_of_parts + tl.program_id(0) * splits
        if LOWEST is not None:
            tl.store(levels + split, level)
        _store(
            parts, lses, (first_head + heads) * splits + split, is_head, total, weight, peak, DIM_V, WIDTH_V
        )
        tl.debug_barrier()  # one thread counts, once all have stored
        if tl.atomic_add(finished + tl.program_id(0), 1, sem="acq_rel") == splits - 1:
            tl.store(finished + tl.program_id(0), 0)
            _join(
                out,
                lse,
                parts,
                lses,
                levels,
                first_head,
                count,
                splits,
                DIM_V,
                WIDTH_V,
                JOINED,
                JOINED_ROWS,
                LOWEST is not None,
            )


@triton.jit
def nothing(unused):  # type: ignore[no-untyped-def]
    """Shows whether any kernel can be built."""


@triton.jit
def assert_pages(row, count, pages):  # type: ignore[no-untyped-def]
    """The first `count` entries of a table's row. In a loop of its own: an assertion stops prefetching."""
    for first in range(0, count, 512):
        column = first + tl.arange(0, 512)
        page = tl.load(row + column, column < count, 0)
        tl.device_assert((page >= 0) & (page < pages), "attn: block_table names a page that k does not have")


@triton.jit
def _join(  # type: ignore[no-untyped-def]
    out,
    lse,
    parts,
    lses,
    levels,
    first_head,
    count,
    splits,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    JOINED: tl.constexpr,
    ROWS: tl.constexpr,
    LEVELED: tl.constexpr,
):
    """`JOINED` splits at a time, and in their own order, so the result is the same whichever came last."""
    heads, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, None, :]
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    level = 0.0
    if LEVELED:
        highest = tl.full((JOINED,), -float("inf"), tl.float32)
        for first in range(0, splits, JOINED):
            some = first + tl.arange(0, JOINED)
            highest = tl.maximum(
                highest, tl.load(levels + some, some < splits, -float("inf"), cache_modifier=".cg")
            )
        level = tl.max(highest)
    for first in range(0, splits, JOINED):
        split = first + tl.arange(0, JOINED)[None, :]
        places, is_part = (
            (first_head + heads[:, None]) * splits + split,
            (heads[:, None] < count) & (split < splits),
        )
        # Other multiprocessors wrote these, so they are read past this one's own cache.
        scores = tl.load(lses + places, is_part, -float("inf"), cache_modifier=".cg")
        if LEVELED:
            scores += tl.load(levels + split, split < splits, level, cache_modifier=".cg") - level
        values = tl.load(
            parts + places[:, :, None] * DIM + column,
            is_part[:, :, None] & (column < DIM),
            0.0,
            cache_modifier=".cg",
        )
        peak, weight, kept, weights = _softmax_step(peak, weight, scores)
        total = total * kept[:, None] + tl.sum(values * weights[:, :, None], 1)
    _store(out, lse, first_head + heads, heads < count, total, weight, peak + level, DIM, WIDTH)


@triton.jit
def _softmax_step(before, weight, scores):  # type: ignore[no-untyped-def]
    """Each row's new peak and sum of weights, the factor for its earlier sums, and the scores' weights."""
    peak = tl.maximum(before, tl.max(scores, 1))
    base = tl.where(peak == -float("inf"), 0.0, peak)
    kept, weights = tl.exp(before - base), tl.exp(scores - base[:, None])
    return peak, weight * kept + tl.sum(weights, 1), kept, weights


@triton.jit
def _store(  # type: ignore[no-untyped-def]
    out, lse, rows, is_row, total, weight, peak, DIM: tl.constexpr, WIDTH: tl.constexpr
):
    weight = tl.where(weight == 0, 1.0, weight)  # no key was seen, and the peak is -inf
    column = tl.arange(0, WIDTH)[None, :]
    tl.store(out + rows[:, None] * DIM + column, total / weight[:, None], is_row[:, None] & (column < DIM))
    if lse is not None:
        tl.store(lse + rows, peak + tl.log(weight), is_row)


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
    """Without a split's empty blocks at either end: left padding, or the unused part of a static cache.

    Also gives the split's level.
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


@triton.jit
def _tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 it takes the series, since the difference would lose digits."""
    series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
