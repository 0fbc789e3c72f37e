"""Launch the decoding kernel. Decoding mostly waits for the host, so little is left for each call."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends import guards
from attn.backends.base import NO_LSE, Forward
from attn.backends.decoding import join, kernel, tiling
from attn.backends.launcher import Launcher
from attn.spec.call import Call

_VECTOR = 8  # elements in 16 bytes
_FARTHEST_KEYS = 2**24  # elements apart: the places within a block of 64 have 32 bits


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    call: Call,
    used_kv: Tensor | None = None,
    block_table: Tensor | None = None,
    attn_mask: Tensor | None = None,
) -> Launch | None:
    """None unless the strides let the kernel load 16 bytes at a time, and count a block in 32 bits."""
    (q_row, q_query, q_head, q_step), (*of_k, k_step), (*of_v, v_step) = q.stride(), k.stride(), v.stride()
    strides = (q_row, q_query if call.extent.max_q > 1 else 0, q_head, *of_k, *of_v)
    if math.gcd(*strides) % _VECTOR or not q_step == k_step == v_step == 1:
        return None
    if max(k.stride(1), v.stride(1)) >= _FARTHEST_KEYS:
        return None
    return Launch(call, strides, k.shape[0], used_kv, block_table, attn_mask)


class Launch:
    """One call, which may be repeated on any tensors with the same sizes and strides. It holds no tensor."""

    def __init__(
        self,
        call: Call,
        strides: tuple[int, ...],
        pages: int,
        used_kv: Tensor | None,
        block_table: Tensor | None,
        attn_mask: Tensor | None,
    ) -> None:
        self.call, self.strides, self.pages = call, strides, pages
        batch, queries, keys = call.extent.batch, call.extent.max_q, call.extent.max_kv
        of_mask = _mask_strides(attn_mask)
        tiles = tiling.tiles_for(call, mask_by_head=of_mask[1] != 0)
        grid = tiling.grid_for(call, tiles)
        self._shape = (batch, queries, call.heads_q, call.dim_v)

        places = 0 if grid.turns == 1 else min(batch, grid.lanes)  # rows that may be cut
        slots, results = grid.lanes + places, queries * call.heads_q
        # The floats of join.workspace.
        self._parts = places and slots * results * (call.dim_v + 2) + grid.lanes * join.CUT.value

        table_row = 0 if block_table is None else block_table.stride(0)
        lowest = None if call.mask_dtype in (None, torch.bool) else torch.finfo(call.mask_dtype).min / 2
        numbers = (
            *[stride // _VECTOR for stride in strides],
            *of_mask,
            table_row,
            pages,
            batch,
            queries,
            keys,
            keys if call.left is None else min(call.left, keys),
            queries if call.right is None else min(call.right, queries),
            grid.lanes,
            grid.turns,
            call.scale,
            call.softcap,
        )
        constants = (
            call.heads_q,
            call.heads_q // call.heads_kv,
            tiles.shared,
            call.dim_qk,
            call.dim_v,
            tiles.rows,
            tiles.width_qk,
            tiles.width_v,
            tiles.block,
            call.page_size,
            _are_aligned(call, tiles.block),
            lowest,
            call.softcap != 0,
            queries > 1,
        )
        kinds = (call.dtype, call.needs_lse, call.mask_dtype, used_kv is None)
        self._attend = _Bound(
            _attending(tiles.warps, tiles.stages, tiles.registers, kinds, constants),
            (grid.lanes * grid.programs, 1),
            numbers + constants,
        )
        self._join = None
        checks = 0 if used_kv is None else guards.row_programs(batch, keys, call.page_size)
        if places or checks:
            tile, programs = tiling.join_tile(call, tiles)
            of_join = (call.page_size, call.heads_q, call.dim_v, tiles.width_v, tile, lowest is not None)
            self._join = _Bound(
                _joining(kinds, of_join),
                (checks + (grid.lanes * programs if places else 0), 1),
                (slots, queries, programs, checks, batch, keys, table_row, pages, *of_join),
            )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        used_kv: Tensor | None,
        block_table: Tensor | None,
        attn_mask: Tensor | None,
    ) -> Forward | None:
        """On the current stream. None unless q, k and v start on 16-byte boundaries."""
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15:
            return None
        out, lse = q.new_empty(self._shape), None
        if self.call.needs_lse:
            batch, queries, heads, _ = self._shape
            lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
        parts = q.new_empty(self._parts, dtype=torch.float32)
        launcher, grid, numbers = self._attend
        launcher.launch(grid, (q, k, v, out, lse, used_kv, block_table, attn_mask, parts), numbers)
        if self._join is not None:
            launcher, grid, numbers = self._join
            launcher.launch(grid, (out, lse, parts, used_kv, block_table), numbers)
        return out, NO_LSE if lse is None else lse, None


class _Bound(NamedTuple):
    """A kernel with its grid, and with all its arguments but the tensors."""

    launcher: Launcher
    grid: tuple[int, int]
    numbers: tuple[object, ...]


@functools.cache
def _attending(warps: int, stages: int, registers: int, *compiled_for: object) -> Launcher:
    return Launcher(kernel.attend, overlaps=True, num_warps=warps, num_stages=stages, maxnreg=registers)


@functools.cache
def _joining(*compiled_for: object) -> Launcher:
    return guards.asserting(join.join, num_warps=1, num_stages=1)


def _are_aligned(call: Call, block: int) -> bool:
    """Whether a block of keys is always a part of one page, or a number of whole ones."""
    if not call.page_size:
        return True
    return call.left is None and (call.page_size % block == 0 or block % call.page_size == 0)


def _mask_strides(mask: Tensor | None) -> tuple[int, int, int]:
    """By row, head and key."""
    if mask is None:
        return 0, 0, 0
    (rows, heads, _, keys), (row, head, _, key) = mask.shape, mask.stride()
    return row * (rows > 1), head * (heads > 1), key * (keys > 1)
