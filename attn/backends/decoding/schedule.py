"""Share a batch's live keys evenly among the programs, on the device, so that it holds in a CUDA graph too.

The rows are laid end to end, each as long as its cost in blocks of keys, and that line is cut into equal
shares. A *lane* takes one share. It is one program for each key head, so the heads of a token, which lie side
by side, are read at the same time. A row that is cut gives one *part* in each of its lanes.
"""

from __future__ import annotations

import triton
import triton.language as tl

ROW_COST = tl.constexpr(2)  # loading the queries and storing the result; it also gives an empty row a lane
LEAST_SHARE = tl.constexpr(2)
_SCANNED = tl.constexpr(256)  # rows at a time


@triton.jit
def within(length, keys):  # type: ignore[no-untyped-def]
    """So that a wrong length reads nothing outside the cache before its assertion stops the GPU."""
    return tl.minimum(tl.maximum(length, 0), keys)


@triton.jit
def cost(length, reach, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.cdiv(tl.minimum(length, reach), BLOCK) + ROW_COST


@triton.jit
def find_share(used, batch, keys, reach, lane, lanes, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The length of a share, the first row in this lane's, and where that row begins on the line."""
    total = 0
    for first in range(0, batch, _SCANNED):
        total += tl.sum(_costs(used, first, batch, keys, reach, BLOCK))
    share = tl.maximum(tl.cdiv(total, lanes), LEAST_SHARE)
    row, row_begins, before = 0, 0, 0
    for first in range(0, batch, _SCANNED):
        costs = _costs(used, first, batch, keys, reach, BLOCK)
        is_earlier = before + tl.cumsum(costs) <= lane * share
        row += tl.sum(is_earlier.to(tl.int32))
        row_begins += tl.sum(tl.where(is_earlier, costs, 0))
        before += tl.sum(costs)
    return share, row, row_begins


@triton.jit
def _costs(used, first, batch, keys, reach, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = first + tl.arange(0, _SCANNED)
    lengths = keys
    if used is not None:
        lengths = within(tl.load(used + rows, rows < batch, 0), keys)
    return tl.where(rows < batch, cost(lengths, reach, BLOCK), 0)
