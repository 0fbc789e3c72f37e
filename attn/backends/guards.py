"""What every layer does before and after its kernel, each as one launch of a small Triton kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.launcher import Launcher, wait_for_last_launch

_PAGES = tl.constexpr(1024)  # of one row, for each program
_QUERY_ELEMENTS = 4096  # for each program


def build_nothing(device: torch.device) -> None:
    """Triton needs a C compiler, and an assembler that knows this GPU. An empty grid launches nothing."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot run attn's kernels")
    with torch.cuda.device(device):
        _nothing[(0,)](0, enable_fp_fusion=True)


def check_offsets(cu: Tensor, longest: int, least_tokens: int, tokens: int) -> None:
    _OFFSETS.launch((1, 1), (cu,), (cu.numel() - 1, longest, least_tokens, tokens), cu.dtype)


def check_rows(
    used: Tensor, most: int, table: Tensor | None, pages: int, page_size: int, filled: Tensor | None = None
) -> None:
    """The same launch can fill a (2, batch) int32 tensor: with the rows' numbers, and then with zeros."""
    if batch := used.numel():
        programs = row_programs(batch, most, 0 if table is None else page_size)
        numbers = (batch, most, 0 if table is None else table.stride(0), pages, page_size)
        variant = (used.dtype, table is None, filled is None)
        _ROWS.launch((programs, 1), (used, table, filled), numbers, variant)


def row_programs(batch: int, most: int, page_size: int) -> int:
    """How many must call `assert_row`. Without a table, `page_size` is 0."""
    return batch * (max(1, -(-most // (page_size * _PAGES.value))) if page_size else 1)


def mark_nan_queries_(out: Tensor, q: Tensor) -> None:
    """Give NaN to each query that is not finite. Each head of q starts on a 16-byte boundary."""
    if q.dim() == 3:
        out, q = out[None], q[None]
    batch, length, heads, dim_qk = q.shape
    width = 1 << (dim_qk - 1).bit_length()
    cells, at_once = batch * length * heads, _QUERY_ELEMENTS // width
    strides = (*[stride // 8 for stride in q.stride()[:3]], *out.stride()[:3])
    constants = (heads, dim_qk, out.shape[-1], width, at_once)
    grid = (-(-cells // at_once), 1)
    _NAN_QUERIES.launch(grid, (q, out), (*strides, cells, length, *constants), (q.dtype, constants))


def asserting(kernel: object, **options: object) -> Launcher:
    """Triton keeps assertions only when debugging, which by default also checks every sum for overflow."""
    return Launcher(kernel, overlaps=True, debug=True, sanitize_overflow=False, **options)


@triton.jit
def _nothing(unused):  # type: ignore[no-untyped-def]
    """Shows whether any kernel can be built."""


@triton.jit(
    do_not_specialize=["batch", "longest", "least_tokens", "tokens"], do_not_specialize_on_alignment=["cu"]
)
def _offsets(cu, batch: tl.int64, longest: tl.int64, least_tokens: tl.int64, tokens: tl.int64):  # type: ignore[no-untyped-def]
    wait_for_last_launch()
    end = tl.load(cu + batch)
    covers = (tl.load(cu) == 0) & (end >= least_tokens) & (end <= tokens)
    tl.device_assert(covers, "attn: cu_seqlens does not fit the number of tokens")
    for first in range(0, batch, 1024):
        index = first + tl.arange(0, 1024)
        length = tl.load(cu + index + 1, index < batch, 0).to(tl.int64) - tl.load(
            cu + index, index < batch, 0
        )
        tl.device_assert((length >= 0) & (length <= longest), "attn: cu_seqlens falls, or exceeds max_seqlen")


@triton.jit(
    do_not_specialize=["batch", "most", "table_row", "pages", "page_size"],
    do_not_specialize_on_alignment=["used", "table", "filled"],
)
def _rows(  # type: ignore[no-untyped-def]
    used,
    table,
    filled,
    batch: tl.int32,
    most: tl.int64,
    table_row: tl.int64,
    pages: tl.int64,
    page_size: tl.int64,
):
    wait_for_last_launch()
    program = tl.program_id(0)
    if filled is not None:
        tl.store(filled + program, program, program < batch)
        tl.store(filled + batch + program, 0, program < batch)
    assert_row(program, used, table, batch, most, table_row, pages, page_size)


@triton.jit
def assert_row(program, used, table, batch, most, table_row, pages, page_size):  # type: ignore[no-untyped-def]
    """One row's length, and some of its pages. Entries after its last page may hold anything."""
    row, part = (program % batch).to(tl.int64), (program // batch).to(tl.int64)
    length = tl.load(used + row)
    tl.device_assert((length >= 0) & (length <= most), "attn: a cache's length or index is out of range")
    if table is not None:
        column = part * _PAGES + tl.arange(0, _PAGES)
        page = tl.load(table + row * table_row + column, column * page_size < tl.minimum(length, most), 0)
        tl.device_assert((page >= 0) & (page < pages), "attn: block_table names a page that k does not have")


@triton.jit(
    do_not_specialize=["q_row", "q_query", "q_head", "out_row", "out_query", "out_head", "cells", "length"],
    do_not_specialize_on_alignment=["out"],
)
def _nan_queries(  # type: ignore[no-untyped-def]
    q,
    out,
    q_row: tl.int64,
    q_query: tl.int64,
    q_head: tl.int64,
    out_row: tl.int64,
    out_query: tl.int64,
    out_head: tl.int64,
    cells: tl.int32,
    length: tl.int32,
    HEADS: tl.constexpr,
    DIM_QK: tl.constexpr,
    DIM_V: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
):
    """A cell is one head of one query. q's strides count vectors of 8 elements."""
    cell = (tl.program_id(0) * CELLS + tl.arange(0, CELLS))[:, None]
    row, query, head = cell // HEADS // length, cell // HEADS % length, cell % HEADS
    column = tl.arange(0, WIDTH)[None, :]
    q += (row * q_row + query * q_query + head * q_head) * 8
    out += row * out_row + query * out_query + head * out_head
    wait_for_last_launch()
    zeros = tl.sum(tl.load(q + column, (cell < cells) & (column < DIM_QK), 0.0).to(tl.float32) * 0, 1)[
        :, None
    ]
    if tl.sum(zeros) != 0:
        for first in range(0, DIM_V, WIDTH):
            tl.store(out + first + column, float("nan"), (zeros != 0) & (first + column < DIM_V))


_OFFSETS, _ROWS, _NAN_QUERIES = asserting(_offsets), asserting(_rows), Launcher(_nan_queries, overlaps=True)
