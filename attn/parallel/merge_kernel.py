"""The operations of `merge` and `scatter`, each as one Triton kernel that reads its parts once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.launcher import Launcher
from attn.parallel.merge import DEPTH, Folded, Part
from attn.spec.call import lse_shape

_ELEMENTS = 1024  # for each program; with weights to work out, twice as many are faster


def fold(folded: Folded | None, parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype) -> Folded:
    values = [part.values.contiguous() for part in parts]
    before, before_lse = folded or (None, None)
    out = before if before is not None and before.dtype == dtype else values[0].new_empty(shape, dtype=dtype)
    lses = [part.lse.contiguous() for part in parts if part.lse is not None]
    lse = lses[0].new_empty(lse_shape(out)) if lses else None
    if not out.numel():
        return out, lse
    *batch, tokens, heads, dim = shape
    width = triton.next_power_of_2(dim)
    cells = max(1, _ELEMENTS * (2 if lses else 1) // width)
    # One compiled kernel serves any parts. Absent ones count zero, and all counts are made multiples of 16,
    # because Triton compiles anew for each pattern of those in a tuple.
    counts = (*(16 * part.where.count for part in parts), *(0,) * (DEPTH - len(parts)))
    with torch.cuda.device(out.get_device()):
        _fold[(math.prod(batch) * triton.cdiv(tokens * heads, cells),)](
            out,
            lse,
            before,
            before_lse,
            _filled(values),
            _filled(lses) if lses else None,
            _filled([part.where.inverse for part in parts]),
            counts,
            tokens,
            heads,
            PARTS=DEPTH,
            DIM=dim,
            WIDTH=width,
            CELLS=cells,
        )
    return out, lse


class Rows:
    """The launches of one `Scatter`, which every layer repeats. All tensors are contiguous."""

    def __init__(self, first: int, places: Tensor) -> None:
        self._places, (depth, self._span) = places, places.shape
        self._numbers = first, self._span, depth

    def add(self, x: Tensor, rows_x: Tensor, y: Tensor | None = None, rows_y: Tensor | None = None) -> None:
        size_x, size_y = math.prod(x.shape[1:]), 0 if y is None else math.prod(y.shape[1:])
        grid = self._span, -(-max(size_x, size_y) // (2 * _ELEMENTS))
        self._launch(_ADD_ROWS, grid, (x, rows_x, y, rows_y), (), (size_x, size_y, 2 * _ELEMENTS))

    def merge(self, out: Tensor, lse: Tensor, rows: Tensor, rows_lse: Tensor) -> None:
        tokens, heads, dim = out.shape
        width = 1 << (dim - 1).bit_length()
        cells = max(1, 2 * _ELEMENTS // width)
        grid, counts = (-(-self._span * heads // cells), 1), (tokens, rows.shape[0], heads)
        self._launch(_MERGE_ROWS, grid, (out, lse, rows, rows_lse), counts, (dim, width, cells))

    def _launch(
        self,
        launcher: Launcher,
        grid: tuple[int, int],
        tensors: tuple[Any, ...],
        counts: tuple[int, ...],
        compiled_for: tuple[int, ...],
    ) -> None:
        kinds = [None if x is None else (x.dtype, x.data_ptr() % 16) for x in tensors]
        numbers = (*self._numbers, *counts, *compiled_for)
        launcher.launch(grid, (*tensors, self._places), numbers, (compiled_for, *kinds))


def _filled(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return (*tensors, *tensors[:1] * (DEPTH - len(tensors)))


@triton.jit(do_not_specialize=["tokens", "heads"])
def _fold(  # type: ignore[no-untyped-def]
    out,
    lse,
    before,
    before_lse,
    parts,
    lses,
    places,
    counts,
    tokens,
    heads,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
):
    """A cell is one head of one token."""
    programs = tl.cdiv(tokens * heads, CELLS)
    batch = (tl.program_id(0) // programs).to(tl.int64)
    cell = tl.program_id(0) % programs * CELLS + tl.arange(0, CELLS)
    token, head = cell // heads, cell % heads
    inside = token < tokens
    column = tl.arange(0, WIDTH)[None, :]
    here = (batch * tokens * heads + cell)[:, None] * DIM + column
    lse_here = (batch * heads + head) * tokens + token

    total = tl.zeros((CELLS, WIDTH), tl.float32)
    peak = tl.full((CELLS,), -float("inf"), tl.float32)
    weight = tl.full((CELLS,), 1.0, tl.float32)
    if before is not None:
        total = tl.load(before + here, inside[:, None] & (column < DIM), 0.0)
    if before_lse is not None:
        peak = tl.load(before_lse + lse_here, inside, -float("inf"))

    for i in tl.static_range(PARTS):
        count = counts[i] // 16
        if count > 0:
            row = tl.load(places[i] + token, inside, -1)
            there = ((batch * count + row) * heads + head)[:, None] * DIM + column
            values = tl.load(parts[i] + there, (row >= 0)[:, None] & (column < DIM), 0.0).to(tl.float32)
            if lse is None:
                total += values
            else:
                part_lse = tl.load(lses[i] + (batch * heads + head) * count + row, row >= 0, -float("inf"))
                sees = tl.abs(part_lse) != float("inf")
                higher = tl.where(sees, tl.maximum(peak, part_lse), peak)
                base = tl.where(sees, higher, 0.0)
                old = tl.exp(tl.where(sees, peak - base, 0.0))
                new = tl.exp(tl.where(sees, part_lse - base, -float("inf")))
                total = total * old[:, None] + tl.where(sees[:, None], values, 0.0) * new[:, None]
                peak, weight = higher, weight * old + new

    if lse is not None:
        total *= (1.0 / weight)[:, None]
        tl.store(lse + lse_here, peak + tl.log(weight), inside)
    tl.store(out + here, total.to(out.dtype.element_ty), inside[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["first", "span", "depth"])
def _add_rows(x, rows_x, y, rows_y, places, first, span, depth, size_x, size_y, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    _add_to_token(x, rows_x, places, first, span, depth, size_x, BLOCK)
    if y is not None:
        _add_to_token(y, rows_y, places, first, span, depth, size_y, BLOCK)


@triton.jit
def _add_to_token(x, rows, places, first, span, depth, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    here = x + (first + token).to(tl.int64) * size + column
    total = tl.load(here, column < size, 0.0).to(tl.float32)
    layer = 0
    while layer < depth:  # Triton's interpreter takes no `range` of a variable with NumPy 2.4
        row = tl.load(places + layer * span + token).to(tl.int64)
        layer += 1
        total += tl.load(rows + row * size + column, (column < size) & (row >= 0), 0.0).to(tl.float32)
    tl.store(here, total.to(x.dtype.element_ty), column < size)


@triton.jit(do_not_specialize=["first", "span", "depth", "tokens", "count", "heads"])
def _merge_rows(  # type: ignore[no-untyped-def]
    out,
    lse,
    rows,
    rows_lse,
    places,
    first,
    span,
    depth,
    tokens,
    count,
    heads,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
):
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    token, head = cell // heads, (cell % heads).to(tl.int64)
    inside = token < span
    column = tl.arange(0, WIDTH)[None, :]
    here = ((first + token).to(tl.int64) * heads + head)[:, None] * DIM + column
    lse_here = head * tokens + first + token

    total = tl.load(out + here, inside[:, None] & (column < DIM), 0.0).to(tl.float32)
    peak = tl.load(lse + lse_here, inside, 0.0)
    weight = tl.full((CELLS,), 1.0, tl.float32)
    layer = 0
    while layer < depth:
        row = tl.load(places + layer * span + token, inside, -1).to(tl.int64)
        layer += 1
        there = (row * heads + head)[:, None] * DIM + column
        values = tl.load(rows + there, (row >= 0)[:, None] & (column < DIM), 0.0).to(tl.float32)
        its_lse = tl.load(rows_lse + head * count + row, row >= 0, -float("inf"))
        higher = tl.maximum(peak, its_lse)
        old, new = tl.exp(peak - higher), tl.exp(its_lse - higher)
        total = total * old[:, None] + values * new[:, None]
        peak, weight = higher, weight * old + new

    total *= (1.0 / weight)[:, None]
    tl.debug_barrier()  # several warps may read one of the LSE's values
    tl.store(lse + lse_here, peak + tl.log(weight), inside)
    tl.store(out + here, total.to(out.dtype.element_ty), inside[:, None] & (column < DIM))


_ADD_ROWS, _MERGE_ROWS = Launcher(_add_rows), Launcher(_merge_rows)
