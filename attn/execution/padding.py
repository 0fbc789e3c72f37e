"""Lay a Packing over tensors, and take the padding out of them.

Kernels read whole tiles, so a NaN in padding next to a real token reaches its result, and they leave
padded rows unwritten. Gathering the real tokens first gives every backend tight input and one meaning.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn.errors import TrailingTokens
from attn.spec.call import Offsets
from attn.spec.lengths import Packing, Side, offsets_of
from attn.spec.operands import Operands


class Places(NamedTuple):
    """Where the real tokens of one side lie among all of its tokens."""

    shape: tuple[int, ...]  # (batch, length) or (tokens,)
    room: int
    where: Tensor | None  # None when every token is real
    has_spare: bool  # the count of real tokens is unknown, so surplus entries point at one spare row

    def gather(self, x: Tensor) -> Tensor:
        x = x.flatten(0, len(self.shape) - 1)
        if self.where is None:
            return x
        if self.has_spare:
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        return x.index_select(0, self.where)

    def scatter(self, x: Tensor, fill: float) -> Tensor:
        if self.where is not None:
            x = x.new_full((self.room + 1, *x.shape[1:]), fill).index_copy_(0, self.where, x)[: self.room]
        return x.reshape(*self.shape, *x.shape[1:])


class Padding(NamedTuple):
    q: Places
    kv: Places

    def remove(self, operands: Operands) -> Operands:
        q, k, v = self.q.gather(operands.q), self.kv.gather(operands.k), self.kv.gather(operands.v)
        return Operands(q, k, v, *operands[3:])

    def restore(self, out: Tensor, lse: Tensor, needs_lse: bool) -> tuple[Tensor, Tensor]:
        return self.q.scatter(out, 0.0), self.q.scatter(lse.mT, -math.inf).mT if needs_lse else lse


class Placement(NamedTuple):
    offsets: Offsets | None  # None when the input is dense and all of it is real
    padding: Padding | None  # None when the tensors can go to a kernel as they are


def place(packing: Packing, q: Tensor, k: Tensor) -> Placement:
    """Check `packing` against q and k, which are (batch, length, heads, dim) or (tokens, heads, dim)."""
    if packing.device != q.device:
        raise ValueError(
            f"packing is on {packing.device} and q is on {q.device}; build it with device=q.device"
        )
    return _place_packed(packing, q.shape[0], k.shape[0]) if q.dim() == 3 else _place_dense(packing, q, k)


def _place_packed(packing: Packing, tokens_q: int, tokens_kv: int) -> Placement:
    query, key = packing.packed_sides()
    if torch.compiler.is_compiling():
        query, key = _forget(query), _forget(key)
        offsets = None
    else:
        _check_tokens(query, tokens_q, "q")
        _check_tokens(key, tokens_kv, "k")
        offsets = packing.offsets
    if offsets is None:
        offsets = offsets_of(query, key, tokens_q, tokens_kv)
    if query.starts is None and key.starts is None:
        return Placement(offsets, None)
    return Placement(
        offsets, Padding(_places(query, query.starts, (tokens_q,)), _places(key, key.starts, (tokens_kv,)))
    )


def _place_dense(packing: Packing, q: Tensor, k: Tensor) -> Placement:
    (query, places_q), (key, places_kv) = _dense_side(packing.q, q, "q"), _dense_side(packing.kv, k, "k")
    if places_q.where is None and places_kv.where is None:
        return Placement(None, None)
    return Placement(offsets_of(query, key, q.shape[1], k.shape[1]), Padding(places_q, places_kv))


def _forget(side: Side) -> Side:
    """Without host values, a compiled graph does not specialise on one batch's lengths."""
    return Side(side.argument, side.cu, side.starts, side.longest, None, None)


def _check_tokens(side: Side, tokens: int, tensor: str) -> None:
    if side.host_cu is None:
        return
    if side.host_starts is None:
        if side.host_cu[-1] != tokens:
            raise (TrailingTokens if side.host_cu[-1] < tokens else ValueError)(
                f"{side.argument} describes {side.host_cu[-1]} tokens, but {tensor} has {tokens}; "
                "for padding between or after sequences, use attn.Packing with starts"
            )
    elif side.host_starts and (end := side.host_starts[-1] + side.host_cu[-1] - side.host_cu[-2]) > tokens:
        raise ValueError(f"starts and {side.argument} reach token {end}, but {tensor} has {tokens}")


def _dense_side(side: Side | None, x: Tensor, tensor: str) -> tuple[Side, Places]:
    batch, length = x.shape[:2]
    rows = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
    compiling = torch.compiler.is_compiling()
    if side is None:
        host_rows = None if compiling else tuple(row * length for row in range(batch + 1))
        side = Side(tensor, rows, None, length, host_rows, None)
        return side, _places(side, None, (batch, length))
    if side.argument.startswith("cu_") or side.starts is not None:
        name = side.argument if side.starts is None else side.argument.replace("seqlens", "starts")
        raise ValueError(
            f"{name} describes packed input and needs qkv_format='thd'; "
            "a dense format takes only seqlens_q and seqlens_kv, meaning right padding"
        )
    if len(side.cu) - 1 != batch:
        raise ValueError(
            f"{side.argument} has {len(side.cu) - 1} entries, but {tensor} has a batch of {batch}"
        )
    if compiling:
        side = _forget(side)
    if side.host_cu is not None and side.longest is not None and side.longest > length:
        raise ValueError(f"{side.argument} holds {side.longest}, but {tensor} has a length of {length}")
    all_real = side.host_cu is not None and side.host_cu[-1] == batch * length
    return side, _places(side, None if all_real else rows[:-1], (batch, length))


def _places(side: Side, starts: Tensor | None, shape: tuple[int, ...]) -> Places:
    room = shape[0] * shape[1] if len(shape) == 2 else shape[0]
    if starts is None:
        return Places(shape, room, None, False)
    tokens = torch.arange(room if side.host_cu is None else side.host_cu[-1], device=starts.device)
    sequence = torch.searchsorted(side.cu[1:-1].long(), tokens, right=True)
    index = tokens + (starts - side.cu[:-1])[sequence]
    if side.host_cu is None:
        index = torch.where(tokens < side.cu[-1], index, room)
    return Places(shape, room, index, side.host_cu is None)
