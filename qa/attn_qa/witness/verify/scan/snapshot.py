"""Get at the tensors of a call inside a CUDA graph, whose later nodes may write over them.

The call's scan copies them, in the one replay in which it is armed. A tensor that is too large for that, such
as a cache, is read in place afterwards, if the job still holds it and its checksum is the same.
"""

from __future__ import annotations

import enum
import struct
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...reading.layout import last_offset
from .scanner import MOST_SPANS, NO_SPANS, Scanner

MOST_STAGED = 96 * 2**20
_SUMS = 512  # bytes before the copies: the checksums from the replay, and those from after it


@dataclass
class _Span:
    start: int
    end: int
    storage: weakref.ref[Any]
    staged_at: int = -1


class _Kept(NamedTuple):
    span: _Span
    address: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Borrowed(NamedTuple):
    """An object that may hold tensors, which we must not keep alive in the graph's memory pool."""

    reference: weakref.ref[Any]


class Snapshot:
    def __init__(self, call: Any, device: torch.device) -> None:
        """`call` is any tree of lists, tuples and dicts. None of its tensors on the device is held."""
        self._device, self._size = device, _SUMS
        self._leaves, self._structure = tree_flatten(call)
        for index, x in enumerate(self._leaves):
            if type(x).__weakrefoffset__ and not isinstance(x, (Tensor, enum.Enum)):
                self._leaves[index] = _Borrowed(weakref.ref(x))
        self._spans: list[_Span] = []
        places = [
            index for index, x in enumerate(self._leaves) if isinstance(x, Tensor) and x.device == device
        ]
        for index in sorted(places, key=lambda index: self._leaves[index].data_ptr()):
            x = self._leaves[index]
            if x.numel():
                self._leaves[index] = _Kept(self._cover(x), x.data_ptr(), x.shape, x.stride(), x.dtype)
        for span in sorted(self._spans, key=lambda span: span.end - span.start):
            if self._size + span.end - span.start <= MOST_STAGED:
                span.staged_at, self._size = self._size, self._size + span.end - span.start
        self.spans = NO_SPANS
        if len(self._spans) <= MOST_SPANS:
            fields = [
                x for span in self._spans for x in (span.start, (span.end - span.start) // 16, span.staged_at)
            ]
            self.spans = struct.pack(f"{1 + len(fields)}q", len(self._spans), *fields).ljust(
                len(NO_SPANS), b"\0"
            )

    def is_possible(self) -> bool:
        if any(isinstance(x, _Borrowed) and x.reference() is None for x in self._leaves):
            return False
        return self.spans != NO_SPANS and all(
            span.staged_at >= 0 or _storage(span) is not None for span in self._spans
        )

    def new_staging(self) -> Tensor:
        staging = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        staging[:_SUMS].zero_()
        return staging

    def restore(self, scanner: Scanner, staging: Tensor) -> Any:
        """The call as it was in the armed replay. None if a tensor that was not copied has changed since."""
        if not self.is_possible():
            return None
        if any(span.staged_at < 0 for span in self._spans):
            scanner.sum(self.spans, staging.data_ptr() + _SUMS // 2)
        during, after = staging[:_SUMS].view(torch.int64).view(2, -1).tolist()
        if (
            not during[MOST_SPANS] or during[:MOST_SPANS] != after[:MOST_SPANS]
        ):  # The first says that it was taken.
            return None
        leaves = [self._view(x, staging) if isinstance(x, _Kept) else x for x in self._leaves]
        leaves = [x.reference() if isinstance(x, _Borrowed) else x for x in leaves]
        return tree_unflatten(leaves, self._structure)

    def _cover(self, x: Tensor) -> _Span:
        """Tensors come by their addresses, and those that overlap share a span."""
        after_last = x.data_ptr() + (last_offset(x) + 1) * x.element_size()
        start, end = x.data_ptr() // 16 * 16, -(-after_last // 16) * 16
        if not self._spans or start >= self._spans[-1].end:
            self._spans.append(_Span(start, end, weakref.ref(x.untyped_storage())))
        self._spans[-1].end = max(self._spans[-1].end, end)
        return self._spans[-1]

    def _view(self, kept: _Kept, staging: Tensor) -> Tensor:
        if kept.span.staged_at >= 0:
            storage, offset = staging.untyped_storage(), kept.span.staged_at + kept.address - kept.span.start
        else:
            storage = _storage(kept.span)
            offset = kept.address - storage.data_ptr()
        empty = torch.empty(0, dtype=kept.dtype, device=self._device)
        return empty.set_(storage, offset // kept.dtype.itemsize, kept.shape, kept.stride)


def _storage(span: _Span) -> Any:
    """None once the job has let it go, or has moved it."""
    storage = span.storage()
    if storage is None or not storage.data_ptr() - 16 < span.start:
        return None
    return storage if span.end < storage.data_ptr() + storage.nbytes() + 16 else None
