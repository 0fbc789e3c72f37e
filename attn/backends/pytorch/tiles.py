"""Cut a call into blocks for kernels that know neither packing nor windows.

Blocks hold a bounded number of queries and only the keys that those can see, so an explicit mask never
grows with the square of the length.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Forward, Gradients
from attn.backends.pytorch.bias import Bias
from attn.spec.call import Call, Extent, Offsets, lse_shape

ROWS = 512
_BIAS_ENTRIES_ON_CPU, _BIAS_ENTRIES = 2**24, 2**28


class Tile(NamedTuple):
    rows: slice
    keys: slice
    causal: bool = False  # square, and masked above the diagonal by the kernel itself
    # A window is the same along each diagonal. This holds what each sees, from the bottom left corner's on.
    diagonals: Tensor | None = None
    visible: Tensor | None = None  # (rows, keys), for a mask that is no window
    shift: int | Tensor = 0  # from a query to the key on its diagonal
    sequences: slice | Tensor = slice(None)  # those of the batch that it covers, or that of each row
    bias: Tensor | None = None  # broadcasts to the scores, in place of any mask. It may leave a row blind.
    dbias: Tensor | None = None  # the scores' gradient is summed into it

    def mask(self) -> Tensor | None:
        """(rows, keys), true where a query sees a key."""
        if self.diagonals is None:
            return self.visible
        return self.last_row_first(self.diagonals).contiguous().flip(0)

    def last_row_first(self, diagonals: Tensor) -> Tensor:
        """In that order a window is a view of its diagonals, and takes no memory."""
        return diagonals.unfold(0, self.keys.stop - self.keys.start, 1)


_WHOLE = {causal: Tile(slice(None), slice(None), causal) for causal in (False, True)}


class TiledKernel(ABC):
    """A kernel for one block of (batch, heads, length, dim) tensors, run over all of a call's blocks."""

    # A fused kernel takes unmasked and square causal sequences whole.
    fused: ClassVar[bool]

    def rows_at_once(self, keys: int) -> int:
        return ROWS

    @abstractmethod
    def forward_tile(
        self, q: Tensor, k: Tensor, v: Tensor, tile: Tile, call: Call
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward_tile(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: Tile, call: Call
    ) -> Gradients: ...

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None, bias: Bias | None = None
    ) -> Forward:
        if _group_sees_alike(call, bias):  # as the queries of one head, it reads the keys once, with no copy
            batch, group = call.extent.batch, call.heads_q // call.heads_kv
            folded = call._replace(heads_q=call.heads_kv, extent=Extent.dense(batch, group, k.shape[1]))
            q = q.reshape(batch, call.heads_kv, group, call.dim_qk).transpose(1, 2)
            out, lse, _ = self.forward(q, k, v, folded, None, bias)
            return out.transpose(1, 2).reshape(batch, 1, -1, call.dim_v), lse.reshape(batch, -1, 1), None
        if whole := self._whole(call, bias):
            out, lse = self.forward_tile(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), whole, call)
            return out.transpose(1, 2), lse, None
        out = q.new_zeros(*q.shape[:-1], call.dim_v)
        lse = q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)
        for tile in self._tiles(call, offsets, q.shape[-3], k.shape[-3], bias):
            part, part_lse = self.forward_tile(
                _heads_first(q, tile.rows), _heads_first(k, tile.keys), _heads_first(v, tile.keys), tile, call
            )
            _heads_first(out, tile.rows).copy_(part)
            _lse_rows(lse, tile.rows).copy_(part_lse)
        return out, lse, None

    def read_cache(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, used_kv: Tensor, bias: Bias | None = None
    ) -> Forward:
        """Row by row, on views. For a CPU, where the lengths are at hand."""
        out = q.new_zeros(*q.shape[:-1], call.dim_v)
        lse = q.new_full(lse_shape(q), -math.inf, dtype=call.lse_dtype)
        for row, used in enumerate(used_kv.tolist()):
            if used:
                alone = call.fit(Extent.dense(1, q.shape[1], used), call.left, call.right)
                rows = slice(row, row + 1)
                keys, values, own = k[rows, :used], v[rows, :used], bias and bias.of_sequence(row)
                out[rows], lse[rows], _ = self.forward(q[rows], keys, values, alone, None, own)
        return out, lse, None

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
        bias: Bias | None = None,
    ) -> Gradients:
        out, lse, _ = saved
        if bias is not None:  # any finite number gives a blind row weights of zero
            lse = lse.masked_fill(lse == -math.inf, 0)

        def gradients(tile: Tile) -> Gradients:
            rows_dout, rows_q, rows_out = (_heads_first(x, tile.rows) for x in (dout, q, out))
            keys, values = _heads_first(k, tile.keys), _heads_first(v, tile.keys)
            return self.backward_tile(
                rows_dout, rows_q, keys, values, rows_out, _lse_rows(lse, tile.rows), tile, call
            )

        if whole := self._whole(call, bias):
            dq, dk, dv = (gradient.transpose(1, 2) for gradient in gradients(whole))
        else:
            dq = torch.zeros_like(q)
            dk, dv = torch.zeros_like(k, dtype=call.lse_dtype), torch.zeros_like(v, dtype=call.lse_dtype)
            for tile in self._tiles(call, offsets, q.shape[-3], k.shape[-3], bias):
                part_dq, part_dk, part_dv = gradients(tile)
                _heads_first(dq, tile.rows).copy_(part_dq)
                _heads_first(dk, tile.keys).add_(part_dk)
                _heads_first(dv, tile.keys).add_(part_dv)
        return dq.to(call.dtype), dk.to(call.dtype), dv.to(call.dtype)

    def _step(self, call: Call, keys: int, bias: Bias | None) -> int:
        if bias is None or not self.fused:
            return self.rows_at_once(keys)
        rows = (_BIAS_ENTRIES if call.gpu else _BIAS_ENTRIES_ON_CPU) // (bias.planes(call) * keys)
        return max(32, min(rows, ROWS) if call.causal or call.windowed else rows)

    def _whole(self, call: Call, bias: Bias | None) -> Tile | None:
        """The one block that covers all of a dense call, if there is one."""
        extent = call.extent
        if extent.packed or not self.fused or call.left is not None:
            return None
        if bias is None and (call.right is None or (call.right == 0 and extent.square)):
            return _WHOLE[call.right == 0]
        if call.has_blind_rows or extent.max_q > self._step(call, extent.max_kv, bias):
            return None
        return next(self._tiles(call, None, extent.max_q, extent.max_kv, bias))

    def _tiles(
        self, call: Call, offsets: Offsets | None, tokens_q: int, tokens_kv: int, bias: Bias | None
    ) -> Iterator[Tile]:
        if offsets is None:
            tiles = self._sequence_tiles(call, range(tokens_q), range(tokens_kv), slice(None), bias)
        elif offsets.host_q is None or offsets.host_kv is None:
            tiles = _unread_tiles(call, offsets, tokens_q, tokens_kv)
        else:
            spans = enumerate(zip(pairwise(offsets.host_q), pairwise(offsets.host_kv), strict=True))
            tiles = chain.from_iterable(
                self._sequence_tiles(call, range(*rows), range(*keys), slice(index, index + 1), bias)
                for index, (rows, keys) in spans
            )
        return tiles if bias is None else (bias.put_on(tile, call) for tile in tiles)

    def _sequence_tiles(
        self, call: Call, rows: range, keys: range, sequences: slice, bias: Bias | None
    ) -> Iterator[Tile]:
        if not rows or not keys:
            return
        shift = keys.stop - rows.stop  # from a query to the key on its diagonal
        first = rows.start if call.right is None else max(rows.start, keys.start - shift - call.right)
        plain = self.fused and bias is None and not call.windowed
        if plain and (not call.causal or rows.stop - first == len(keys)):
            yield Tile(slice(first, rows.stop), slice(keys.start, keys.stop), call.causal)
            return
        reach = len(keys) if call.left is None or call.right is None else call.left + call.right + 1
        step = self._step(call, min(reach, len(keys)), bias)
        for start in range(first, rows.stop, step):
            stop = min(start + step, rows.stop)
            low = keys.start if call.left is None else max(keys.start, start + shift - call.left)
            high = keys.stop if call.right is None else min(keys.stop, stop + shift + call.right)
            diagonals = None
            if call.windowed or call.causal:
                distances = torch.arange(low - (stop - 1 + shift), high - (start + shift), device=call.device)
                diagonals = _within_window(call, distances)
            yield Tile(
                slice(start, stop), slice(low, high), diagonals=diagonals, shift=shift, sequences=sequences
            )


def _unread_tiles(call: Call, offsets: Offsets, tokens_q: int, tokens_kv: int) -> Iterator[Tile]:
    """Blocks over all keys, masked on the device. Unlike other blocks, these may hold blind rows."""
    keys = torch.arange(tokens_kv, device=call.device)
    for start in range(0, tokens_q, ROWS):
        rows = torch.arange(start, min(start + ROWS, tokens_q), device=call.device)
        sequence = torch.searchsorted(offsets.cu_q[1:-1].long(), rows, right=True)
        low, high = offsets.cu_kv[sequence, None], offsets.cu_kv[sequence + 1, None]
        shift = high - offsets.cu_q[sequence + 1, None]
        visible = (keys >= low) & (keys < high) & _within_window(call, keys - (rows[:, None] + shift))
        yield Tile(
            slice(start, start + len(rows)),
            slice(0, tokens_kv),
            visible=visible,
            shift=shift,
            sequences=sequence,
        )


def _within_window(call: Call, distance: Tensor) -> Tensor:
    visible = torch.ones_like(distance, dtype=torch.bool)
    if call.left is not None:
        visible &= distance >= -call.left
    if call.right is not None:
        visible &= distance <= call.right
    return visible


def _group_sees_alike(call: Call, bias: Bias | None) -> bool:
    """Whether each sequence has one query, and nothing tells the heads of a group apart."""
    if call.extent.max_q != 1 or call.extent.packed or call.heads_q == call.heads_kv:
        return False
    if call.causal or call.windowed or call.dropout_p:
        return False
    return bias is None or (
        bias.alibi_slopes is None and bias.attn_mask is not None and bias.attn_mask.shape[1] == 1
    )


def _heads_first(x: Tensor, tokens: slice) -> Tensor:
    return (x[None] if x.dim() == 3 else x)[:, tokens].transpose(1, 2)


def _lse_rows(lse: Tensor, rows: slice) -> Tensor:
    return (lse[None] if lse.dim() == 2 else lse)[..., rows]
