"""Rectangles made ready for a device: the tokens that one kernel call takes, and its description."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Backend, Forward, Gradients
from attn.execution import kernels
from attn.parallel.masks import Rectangle
from attn.parallel.sharding import indices
from attn.spec.call import Call, Extent, Offsets
from attn.spec.operands import Operands

TOKENS = -3  # the axis of tokens, dense or packed


class Selection:
    """Some of a tensor's `size` tokens."""

    def __init__(self, spans: Sequence[range], size: int, device: torch.device) -> None:
        self.spans, self._device = spans, device
        self.size = size
        self.count = sum(map(len, spans))
        self.is_whole = list(spans) == [range(size)]
        if len(spans) > 1:  # now, since a copy to the device makes the host wait
            self.index = indices(spans).to(device)

    @functools.cached_property
    def index(self) -> Tensor:
        return indices(self.spans).to(self._device)

    @functools.cached_property
    def inverse(self) -> Tensor:
        """Each token's place among the selected ones, or -1. None may be selected twice."""
        places = torch.arange(self.count, dtype=torch.int32, device=self._device)
        return places.new_full((self.size,), -1).index_copy_(0, self.index, places)

    def take(self, x: Tensor, dim: int = TOKENS) -> Tensor:
        if self.is_whole:
            return x
        if len(self.spans) == 1:
            return x.narrow(dim, self.spans[0].start, self.count)
        return x.index_select(dim, self.index)

    def shape_in(self, x: Tensor) -> tuple[int, ...]:
        return (*x.shape[:TOKENS], self.count, *x.shape[-2:])


class Selector:
    """Takes selections from tensors. It keeps the last one, which a causal ring asks for at every step."""

    def __init__(self, *tensors: Tensor, dim: int = TOKENS) -> None:
        self._tensors, self._dim = tensors, dim
        self._selection: Selection | None = None
        self._taken: Sequence[Tensor] = ()

    def __call__(self, selection: Selection) -> Sequence[Tensor]:
        if selection.is_whole:
            return self._tensors
        if selection is not self._selection:
            self._selection, self._taken = selection, [selection.take(x, self._dim) for x in self._tensors]
        return self._taken


class Block(NamedTuple):
    rows: Selection
    keys: Selection
    call: Call
    offsets: Offsets | None
    backend: Backend

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        return kernels.forward(self.backend, Operands(q, k, v), self.call, self.offsets)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Forward) -> Gradients:
        return kernels.backward(self.backend, dout, Operands(q, k, v), saved, self.call, self.offsets)


class BlockMaker:
    """Makes the blocks of one schedule. Equal selections and offsets become one object."""

    def __init__(self, backend: Backend, call: Call, size_q: int, size_kv: int) -> None:
        self._backend, self._call, self._size_q, self._size_kv = backend, call, size_q, size_kv
        self._selection = functools.cache(functools.partial(Selection, device=call.device))
        self._offsets = functools.cache(functools.partial(Offsets.from_host, device=call.device))

    def block(self, rectangles: Sequence[Rectangle]) -> Block:
        offsets = None
        if self._call.extent.packed:
            cu_q = (0, *accumulate(len(rectangle.rows) for rectangle in rectangles))
            offsets = self._offsets(cu_q, (0, *accumulate(len(rectangle.keys) for rectangle in rectangles)))
        rows = self._selection(coalesced(rectangle.rows for rectangle in rectangles), self._size_q)
        return Block(rows, self.keys(rectangles), describe(self._call, rectangles), offsets, self._backend)

    def keys(self, rectangles: Sequence[Rectangle]) -> Selection:
        return self._selection(coalesced(rectangle.keys for rectangle in rectangles), self._size_kv)


def describe(call: Call, rectangles: Sequence[Rectangle]) -> Call:
    rows, keys = (
        [len(rectangle.rows) for rectangle in rectangles],
        [len(rectangle.keys) for rectangle in rectangles],
    )
    if call.extent.packed:
        return call.fit(Extent.of_lengths(rows, keys), *rectangles[0].window)
    return call.fit(Extent.dense(call.extent.batch, rows[0], keys[0]), *rectangles[0].window)


def coalesced(spans: Iterable[range]) -> tuple[range, ...]:
    runs: list[range] = []
    for span in spans:
        touches = runs and runs[-1].stop == span.start
        runs.append(range(runs.pop().start, span.stop) if touches else span)
    return tuple(runs)
