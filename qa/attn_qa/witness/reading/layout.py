"""Where each sequence lies in a tensor of (slots, rows, heads, dim).

A slot is a batch entry or a page. A packed tensor has one slot.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ..lazy import torch
from .errors import BadOffsets, Misuse

if TYPE_CHECKING:
    from torch import Tensor


_reads_values = ContextVar("reads_values", default=True)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Read a call without waiting for the GPU. All values that are there read as zero."""
    token = _reads_values.set(False)
    try:
        yield
    finally:
        _reads_values.reset(token)


def on_host(x: Tensor) -> Tensor:
    if x.is_cuda and not _reads_values.get():
        return torch.zeros(x.shape, dtype=x.dtype, device="cpu")
    return x.cpu()


def arange(*bounds: int) -> Tensor:
    return torch.arange(*bounds, device="cpu")


def integers(x: Tensor | list[int]) -> Tensor:
    return (on_host(x) if isinstance(x, torch.Tensor) else torch.tensor(x, device="cpu")).long()


def last_offset(x: Tensor) -> int:
    """In elements, from its first to its last."""
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


class Source(NamedTuple):
    """The arguments that say which rows are used, so that the GPU can tell without the host."""

    starts: Tensor | None = None  # of packed sequences; otherwise each has the slot of its number
    lengths: Tensor | None = None
    sums: Tensor | None = None  # of the lengths before each, where those are not given
    pages: Tensor | None = None
    unit: int = 1  # how many of `starts` make a row


@dataclass(frozen=True)
class Layout:
    slots: Tensor  # of each sequence; with pages, its row of the table
    starts: Tensor
    lengths: Tensor
    pages: Tensor | None = None
    page_size: int = 0
    is_packed: bool = False  # it was given offsets
    is_cut: bool = False  # it was given lengths
    is_even: bool = False  # sequence n fills slot n
    source: Source | None = None  # None if more than that decides

    def find(self, slot: int, row: int) -> tuple[int, int]:
        """The sequence and position of a used row."""
        inside = (self.slots == slot) & (self.starts <= row) & (row < self.starts + self.lengths)
        sequence = int(inside.nonzero()[0])
        return sequence, row - int(self.starts[sequence])

    def used(self, x: Tensor) -> Tensor:
        """(slots, rows): which rows of `x` belong to a sequence."""
        slots, starts, ends = self.spans()
        edges = torch.zeros(x.shape[0], x.shape[1] + 1, dtype=torch.int32, device="cpu")
        for rows, step in ((starts, 1), (ends, -1)):
            edges.index_put_((slots, rows), edges.new_tensor(step), accumulate=True)
        return edges.cumsum(1, dtype=torch.int32)[:, :-1] > 0

    def spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """The slot, first row and end of each run of used rows."""
        slots, starts, ends = self.slots, self.starts, self.starts + self.lengths
        if self.pages is not None:
            first_rows = arange(self.pages.shape[1]) * self.page_size
            slots = self.pages[slots]
            starts, ends = ((x[:, None] - first_rows).clamp(0, self.page_size) for x in (starts, ends))
        filled = ends > starts
        return slots[filled], starts[filled], ends[filled]

    def one_slot_each(self) -> Layout:
        source = self.source and self.source._replace(starts=None)
        return Layout(arange(len(self.lengths)), torch.zeros_like(self.starts), self.lengths, source=source)


def read_layout(
    name: str,
    x: Tensor,
    offsets: Tensor | None = None,
    used: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    pages: Tensor | None = None,
    left_padding: Tensor | None = None,
    appended: Tensor | None = None,
) -> Layout:
    """Copies the lengths to the host, and raises BadOffsets unless all sequences lie inside `x`."""
    count, rows = x.shape[:2]
    source = Source(offsets if pages is None else None, used, offsets if used is None else None, pages)
    is_in_order = slots is None or (not slots.is_cuda and slots.equal(arange(len(slots))))
    is_plain = is_in_order and left_padding is None and appended is None
    if (
        is_plain
        and offsets is None
        and used is None
        and pages is None
        and (slots is None or len(slots) == count)
    ):
        return _even(count, rows)
    if pages is not None:
        count, rows = len(pages), pages.shape[1] * x.shape[1]
    if offsets is not None and pages is None:
        offsets = integers(offsets)
        layout = Layout(torch.zeros_like(offsets[1:]), offsets[:-1], offsets.diff(), is_packed=True)
    else:
        slots = arange(count) if slots is None else integers(slots)
        lengths = torch.full_like(slots, rows) if offsets is None else integers(offsets).diff()
        layout = Layout(slots, torch.zeros_like(slots), lengths)
    if used is not None:
        if len(used) != len(layout.starts):
            raise Misuse(f"{name} has {len(layout.starts)} sequences, but {len(used)} lengths")
        layout = replace(layout, lengths=integers(used), is_cut=True)
    if left_padding is not None:
        padding = integers(left_padding)
        layout = replace(layout, starts=layout.starts + padding, lengths=layout.lengths - padding)
    if appended is not None:
        layout = replace(layout, lengths=layout.lengths + appended)
    _require_inside(name, layout, count, rows)
    if pages is not None:
        layout = replace(layout, pages=integers(pages), page_size=x.shape[1])
        read = layout.spans()[0]
        if len(outside := read[(read < 0) | (read >= len(x))]):
            raise BadOffsets(f"the page table names page {int(outside[0])}, but {name} has {len(x)} pages")
    return replace(layout, source=source) if is_plain else layout


@functools.lru_cache(maxsize=16)
def _even(count: int, rows: int) -> Layout:
    slots = arange(count)
    return Layout(slots, torch.zeros_like(slots), torch.full_like(slots, rows), source=Source(), is_even=True)


def require_at_most(layout: Layout, name: str, declared: int | Tensor | None) -> None:
    """Kernels size their grids by the declared length, and leave out the rows beyond it."""
    if declared is None or not len(layout.lengths) or not _reads_values.get():
        return
    if (longest := int(layout.lengths.max())) > declared:
        raise BadOffsets(
            f"sequence {int(layout.lengths.argmax())} has {longest} rows, but {name} is {declared}"
        )


def _require_inside(name: str, layout: Layout, count: int, rows: int) -> None:
    starts, ends, filled = layout.starts, layout.starts + layout.lengths, layout.lengths > 0
    if len(outside := ((ends < starts) | (filled & ((starts < 0) | (ends > rows)))).nonzero()):
        first = int(outside[0])
        raise BadOffsets(
            f"sequence {first} runs from row {int(starts[first])} to {int(ends[first])}, "
            f"but {name} has rows 0 to {rows}"
        )
    if len(outside := layout.slots[filled & ((layout.slots < 0) | (layout.slots >= count))]):
        raise BadOffsets(f"a sequence is in batch entry {int(outside[0])}, but {name} has {count} entries")
