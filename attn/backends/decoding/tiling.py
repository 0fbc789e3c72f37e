"""The decoding kernel's tiles and grid, from a call's shapes alone. The numbers were tuned on Hopper."""

from __future__ import annotations

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from attn.backends.decoding.schedule import LEAST_SHARE, ROW_COST
from attn.spec.call import Call

_BLOCK_ELEMENTS = 8192  # of k or of v. Two blocks of each must fit SM86's 99 KiB of shared memory.
_REGISTERS = 65536  # of a multiprocessor
_LEAST_ROWS, _MOST_ROWS = 16, 64  # of a matrix product
_JOINED = 1024
_UNCUT_BLOCKS = 8  # A row of so few is read before a second launch could join its parts.


class Tiles(NamedTuple):
    shared: int  # pairs of a query and a head that read their keys together
    rows: int
    width_qk: int
    width_v: int
    block: int  # keys
    warps: int
    stages: int
    resident: int  # programs on each multiprocessor

    @property
    def registers(self) -> int:
        """For each thread, so that all the programs of a multiprocessor fit on it at once."""
        return min(255, _REGISTERS // (self.resident * self.warps * 32) // 8 * 8)


class Grid(NamedTuple):
    lanes: int
    programs: int  # of each lane
    turns: int  # lanes for each row, or 0 to share the keys out by the rows' lengths


def tiles_for(call: Call, mask_by_head: bool) -> Tiles:
    width_qk, width_v = (max(16, next_power_of_2(dim)) for dim in (call.dim_qk, call.dim_v))
    fitting = _BLOCK_ELEMENTS // max(width_qk, width_v)
    pairs = 1 if mask_by_head else call.extent.max_q * call.heads_q // call.heads_kv
    rows = max(_LEAST_ROWS, min(next_power_of_2(pairs), _MOST_ROWS, fitting))
    block, warps, stages, resident = min(64, fitting), 4, 3, 2
    if fitting > 64 and rows < _MOST_ROWS:  # narrow heads
        warps, resident = 2, 4
    if call.page_size:  # the table is fetched as far ahead of the keys as they are of the products
        stages = 2 * stages - 1
    return Tiles(1 if mask_by_head else rows, rows, width_qk, width_v, block, warps, stages, resident)


def grid_for(call: Call, tiles: Tiles) -> Grid:
    batch, queries, keys = call.extent.batch, call.extent.max_q, call.extent.max_kv
    programs = call.heads_kv * cdiv(queries * call.heads_q // call.heads_kv, tiles.shared)
    lanes = max(1, tiles.resident * multiprocessors(call.device) // programs)
    blocks = cdiv(keys if call.left is None else min(call.left + queries, keys), tiles.block)
    if blocks <= _UNCUT_BLOCKS:
        return Grid(batch, programs, turns=1)
    if call.mask_dtype is not None:
        turns = max(1, min(lanes // batch, blocks // LEAST_SHARE.value))
        return Grid(batch * turns, programs, turns)
    useful = cdiv(batch * (blocks + ROW_COST.value), LEAST_SHARE.value)
    return Grid(min(lanes, useful), programs, turns=0)


def join_tile(call: Call, tiles: Tiles) -> tuple[int, int]:
    """The floats that a program joins at a time, and a lane's programs: enough for a row in two parts."""
    return _JOINED, cdiv(2 * call.extent.max_q * call.heads_q * tiles.width_v, _JOINED)


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
