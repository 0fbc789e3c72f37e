"""ALiBi and an explicit mask, as the additive bias that PyTorch's kernels take, one tile at a time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from attn.spec.call import Call
from attn.spec.operands import additive, cut_mask

if TYPE_CHECKING:
    from attn.backends.pytorch.tiles import Tile

_ALL = slice(None)
# Below this the LSE keeps its digits. From here on, subtracting is exact even in 16 bits for every entry that
# is near enough to its row's highest to matter.
_LEAST_LEVEL = 64


class Bias(NamedTuple):
    alibi_slopes: Tensor | None = None
    attn_mask: Tensor | None = None
    dmask: Tensor | None = None  # the mask's gradient is added to it
    # (batch or 1, heads or 1, rows, 1). If given, what each row of the mask has in common is taken out of it
    # and written here, and the LSE is that of the rest: see `attn.execution.leveling`.
    levels: Tensor | None = None

    @staticmethod
    def of(optional: dict[str, Tensor]) -> Bias | None:
        return Bias(**optional) if optional else None

    def of_sequence(self, index: int) -> Bias:
        """For one row of a cache, which never comes with a mask."""
        assert self.alibi_slopes is not None
        return self if self.alibi_slopes.dim() == 1 else Bias(self.alibi_slopes[index])

    def planes(self, call: Call) -> int:
        """How many (rows, keys) matrices one tile's bias, or its gradient, takes."""
        if self.attn_mask is not None and self.alibi_slopes is None and not call.mask_grad:
            return self.attn_mask.shape[0] * self.attn_mask.shape[1]
        return call.heads_q * (1 if call.extent.packed else call.extent.batch)

    def put_on(self, tile: Tile, call: Call) -> Tile:
        """The tile with a bias that holds its window too."""
        # In 16 bits, ALiBi's large distances would lose their differences.
        wide = self.alibi_slopes is not None or call.mask_dtype in (torch.float32, torch.float64)
        dtype = call.lse_dtype if wide else call.dtype
        if self.attn_mask is None:
            assert self.alibi_slopes is not None
            bias = _within_window(_alibi(self.alibi_slopes, tile), tile)
        else:
            mask = cut_mask(self.attn_mask, _ALL, _ALL, tile.rows, tile.keys)
            bias = _within_window(additive(mask, torch.promote_types(mask.dtype, dtype)), tile)
            if self.levels is not None:
                cut_mask(self.levels, _ALL, _ALL, tile.rows).copy_(_level_(bias))
            bias = bias.to(dtype)
            if self.alibi_slopes is not None:
                bias = bias + _alibi(self.alibi_slopes, tile)
        bias = bias.expand(-1, -1, -1, tile.keys.stop - tile.keys.start).contiguous()
        dbias = None if self.dmask is None else cut_mask(self.dmask, _ALL, _ALL, tile.rows, tile.keys)
        return tile._replace(diagonals=None, visible=None, bias=bias, dbias=dbias)


def blind_rows(bias: Tensor) -> Tensor:
    """(batch or 1, heads or 1, rows or 1): true for a query that sees no key."""
    return bias.amax(-1) == -math.inf


def _within_window(bias: Tensor, tile: Tile) -> Tensor:
    visible = tile.mask()
    return bias if visible is None else bias.where(visible, -math.inf)


def _level_(bias: Tensor) -> Tensor:
    """Subtracts each row's highest entry where that is far from zero, and returns what it subtracted."""
    highest = bias.amax(-1, keepdim=True).nan_to_num_(0, 0, 0)
    levels = highest.masked_fill_(highest.abs() < _LEAST_LEVEL, 0)
    bias.sub_(levels)
    return levels


def _alibi(slopes: Tensor, tile: Tile) -> Tensor:
    rows, keys = (torch.arange(x.start, x.stop, device=slopes.device) for x in (tile.rows, tile.keys))
    distance = (keys - (rows[:, None] + tile.shift)).abs()
    if slopes.dim() == 1:
        return -slopes[None, :, None, None] * distance
    if isinstance(tile.sequences, slice):
        return -slopes[tile.sequences, :, None, None] * distance
    return -slopes[tile.sequences].T[None, :, :, None] * distance
