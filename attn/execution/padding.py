"""Lay a Packing over tensors, and take the padding out of them.

Kernels read whole tiles, so a NaN in padding next to a real token reaches its result, and they leave
padded rows unwritten. Gathering the real tokens first gives every backend tight input and one meaning.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.execution import unread
from attn.spec.call import Offsets
from attn.spec.lengths import Packing, offsets_of
from attn.spec.operands import Operands
from attn.spec.sides import Side


class Places(NamedTuple):
    """Where the real tokens of one side lie among all of its tokens."""

    shape: tuple[int, ...]  # (batch, length) or (tokens,)
    room: int
    real: Tensor | None = None  # None when every token is real
    # None when the count of real tokens is unknown. Surplus entries of `real` then point at one spare row.
    padded: Tensor | None = None

    def gather(self, x: Tensor) -> Tensor:
        x = x.flatten(0, len(self.shape) - 1)
        if self.real is None:
            return x
        if self.padded is None:
            return torch.cat([x, x.new_zeros(1, *x.shape[1:])]).index_select(0, self.real)
        return _Gather.apply(x, self)  # type: ignore[no-any-return]

    def scatter(self, x: Tensor, fill: float) -> Tensor:
        if self.padded is not None:
            x = _Scatter.apply(x, self, fill)
        elif self.real is not None:
            x = x.new_full((self.room + 1, *x.shape[1:]), fill).index_copy_(0, self.real, x)[: self.room]
        return x.reshape(*self.shape, *x.shape[1:])


class _Gather(torch.autograd.Function):
    """Autograd's own backward of `index_select` would clear every row and then add to it atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Places) -> Tensor:
        assert places.real is not None
        ctx.places = places
        return x.index_select(0, places.real)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Scatter.apply(gradient, ctx.places, 0.0), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Places, fill: float) -> Tensor:
        assert places.real is not None
        assert places.padded is not None
        ctx.places = places
        result = rows = x.new_empty(places.room, *x.shape[1:])
        if not fill and _can_move_as_complex(x):
            # These kernels move one element a thread, so give them the widest that there is.
            x, rows = x.view(torch.complex128), result.view(torch.complex128)
        rows.index_copy_(0, places.real, x).index_fill_(0, places.padded, fill)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.places), None, None


def _can_move_as_complex(x: Tensor) -> bool:
    aligned = x.is_contiguous() and not (x.shape[-1] * x.itemsize % 16 or x.storage_offset())
    return x.is_cuda and aligned and not torch.are_deterministic_algorithms_enabled()  # that path multiplies


class PagePlaces(NamedTuple):
    """Where the live keys of a paged cache lie. Forward only."""

    page: Tensor
    slot: Tensor
    surplus: Tensor | None  # entries after the last key, when the count of keys is unknown

    def gather(self, x: Tensor) -> Tensor:
        x = x[self.page, self.slot]
        return x if self.surplus is None else x.masked_fill_(self.surplus[:, None, None], 0)


class Padding(NamedTuple):
    q: Places
    kv: Places | PagePlaces

    def remove(self, operands: Operands) -> Operands:
        q, k, v = self.q.gather(operands.q), self.kv.gather(operands.k), self.kv.gather(operands.v)
        return Operands(q, k, v, None, None, *operands[5:])

    def restore(self, out: Tensor, lse: Tensor, needs_lse: bool) -> tuple[Tensor, Tensor]:
        return self.q.scatter(out, 0.0), self.q.scatter(lse.mT, -math.inf).mT if needs_lse else lse


# No offsets for dense input that is all real, and no padding for tensors that a kernel takes as they are.
Placement: TypeAlias = tuple[Offsets | None, Padding | None]


def place(packing: Packing, operands: Operands) -> Placement:
    """For a `packing` that fits the tensors."""
    rows_q, rows_kv = tuple(operands.q.shape[:-2]), tuple(operands.k.shape[:-2])
    if operands.block_table is not None:
        return _place_pages(packing, rows_q, operands.block_table, operands.k)
    if len(rows_q) == 1:
        query, key = packing.packed_sides()
        query, key = unread.packed(query.as_seen(), rows_q[0]), unread.packed(key.as_seen(), rows_kv[0])
    else:
        query = _dense_side(packing.q, rows_q, packing.device)
        key = _dense_side(packing.kv, rows_kv, packing.device)
    if query.starts is None and key.starts is None:
        return offsets_of(query, key, rows_q[0], rows_kv[0]) if len(rows_q) == 1 else None, None
    places_q = _places(query, rows_q)
    alike = query.host_cu is not None and (query.host_cu, query.host_starts) == (key.host_cu, key.host_starts)
    alike = alike and rows_q == rows_kv and (query.starts is None) == (key.starts is None)
    padding = Padding(places_q, places_q if alike else _places(key, rows_kv))
    return offsets_of(query, key, rows_q[-1], rows_kv[-1]), padding


def _place_pages(packing: Packing, rows_q: tuple[int, ...], table: Tensor, k: Tensor) -> Placement:
    query, key = packing.packed_sides()
    if len(rows_q) == 1:
        query = unread.packed(query.as_seen(), rows_q[0])
    else:
        query = _dense_side(packing.q, rows_q, packing.device)
    page_size = k.shape[1]
    room = table.shape[1] * page_size
    key, table = unread.paged(key.as_seen(), table, k)
    if key.host_cu is None:
        count = table.shape[0] * (room if key.longest is None else min(room, key.longest))
    else:
        count = key.host_cu[-1]
    tokens = torch.arange(count, device=table.device)
    sequence = torch.searchsorted(key.cu[1:-1].long(), tokens, right=True)
    position, surplus = tokens - key.cu[sequence], tokens >= key.cu[-1]
    page = table[sequence, (position // page_size).masked_fill(surplus, 0)].masked_fill(surplus, 0)
    keys = PagePlaces(page, position % page_size, surplus if key.host_cu is None else None)
    return offsets_of(query, key, rows_q[-1], room), Padding(_places(query, rows_q), keys)


def _dense_side(side: Side | None, shape: tuple[int, ...], device: torch.device) -> Side:
    """As packed sequences that start at each row."""
    batch, length = shape
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
    if side is None:
        host_rows = None if torch.compiler.is_compiling() else tuple(row * length for row in range(batch + 1))
        return Side("", rows, None, length, host_rows, None)
    return side if side.fills(shape) else unread.padded(side.as_seen(), length)._replace(starts=rows[:-1])


def _places(side: Side, shape: tuple[int, ...]) -> Places:
    room = shape[0] * shape[1] if len(shape) == 2 else shape[0]
    if side.starts is None:
        return Places(shape, room)
    tokens = torch.arange(room if side.host_cu is None else side.host_cu[-1], device=side.cu.device)
    sequence = torch.searchsorted(side.cu[1:-1].long(), tokens, right=True)
    real = tokens + (side.starts - side.cu[:-1])[sequence]
    if side.host_cu is None:
        return Places(shape, room, torch.where(tokens < side.cu[-1], real, room))
    # A padded row lies after the padded rows before it, and after each real one that has no more before it.
    gaps = torch.arange(room - len(tokens), device=real.device)
    return Places(shape, room, real, gaps + torch.searchsorted(real - tokens, gaps, right=True))
