"""Bring a sample's rows, and those that they attend to, onto the device in blocks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading.layout import Layout
from ..reading.problem import Problem
from .bound import Precision
from .sample import Batch

MEMORY = 200 * 2**20  # for one check's blocks. Its results and cuBLAS's workspace fit in the rest of 256 MiB.
_ROWS = 512  # of one pair at once. Fewer rows would be read more often, and more would waste a causal mask.
_FEWEST_OTHERS = 64
_FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


class Queries(NamedTuple):
    """Each tensor begins with (pairs, queries)."""

    positions: Tensor
    heads: Tensor
    q: Tensor
    diagonal: Tensor  # the key that each lines up with
    span: tuple[int, int]  # the lowest and highest of those
    beyond: Tensor | None = None  # True past the end of its sequence, where the last row is repeated


class Keys(NamedTuple):
    positions: Tensor
    k: Tensor
    v: Tensor
    span: tuple[int, int]
    beyond: Tensor | None = None


def screening_dtype(q: Tensor) -> torch.dtype:
    if (
        q.is_cuda
        and q.element_size() <= 2
        and torch.cuda.get_device_capability(q.device) not in _FAST_FLOAT64
    ):
        return torch.float32
    return torch.float64


def blocks(
    problem: Problem, batch: Batch, dtype: torch.dtype, memory: int, *, careful: bool
) -> Iterator[tuple[tuple[slice, slice], Block]]:
    """Each with its place in the batch."""
    numbers, per_row = _numbers_for_a_score(problem, dtype, careful=careful), 10 if careful else 4
    room, width = memory / dtype.itemsize, problem.k.shape[3] + problem.v.shape[3]
    pairs, rows = batch.positions.shape
    rows = max(1, min(rows, _ROWS, int(room / 2 / (numbers * _FEWEST_OTHERS + per_row * width))))
    for_rows, for_each_other = rows * per_row * width, rows * numbers + 2.5 * width
    longest = int(problem.keys.lengths[batch.sequences].max())
    if problem.dout is not None:
        longest = max(longest, int(problem.queries.lengths[batch.sequences].max()) * problem.group)
    others = max(1, min(longest, int((room - for_rows) / for_each_other)))
    at_once = max(1, int(room / (for_rows + others * for_each_other)))
    for first_pair in range(0, pairs, at_once):
        for first_row in range(0, batch.positions.shape[1], rows):
            place = slice(first_pair, first_pair + at_once), slice(first_row, first_row + rows)
            yield place, Block(problem, batch.part(*place), dtype, others)


def _numbers_for_a_score(problem: Problem, dtype: torch.dtype, *, careful: bool) -> float:
    """How many of that dtype are held at once, with the indexes and masks."""
    numbers: float = (26 if careful else 1.5) + (problem.dout is not None)
    numbers += 3 * bool(problem.softcap) + 3 * (problem.alibi_slopes is not None)
    indexes = 7 * (problem.bias is not None) + 24 * bool(problem.mask_mod or problem.score_mod)
    return float(numbers + indexes * 8 / dtype.itemsize)


class Block:
    """A part of a batch. Its own rows are queries or keys, and the other side comes `others` at a time."""

    def __init__(self, problem: Problem, batch: Batch, dtype: torch.dtype, others: int) -> None:
        self.problem, self.batch, self.dtype, self._others = problem, batch, dtype, others
        self.precision, self.device = Precision(problem.q.dtype), problem.q.device
        self._lengths_q, self._lengths_k = (
            x.lengths[batch.sequences] for x in (problem.queries, problem.keys)
        )
        self._shifts = (self._lengths_k - self._lengths_q) * problem.bottom_right
        facts = (batch.sequences, batch.key_heads, self._lengths_q, self._lengths_k, self._shifts)
        self.sequences, self.key_heads, self.lengths_q, self.lengths_k, self.shifts = self.upload(
            torch.stack(facts)[..., None]
        )
        self.positions, self.heads = self.upload(torch.stack((batch.positions, batch.heads)))
        self._places: dict[int, tuple[Layout, Tensor, Tensor, Tensor | None]] = {}

    def upload(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=True)

    def locate(self, layout: Layout, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The slots and rows of positions that are (pairs, any)."""
        if id(layout) not in self._places:
            slots, starts = layout.slots[self.batch.sequences], layout.starts[self.batch.sequences]
            pages = None if layout.pages is None else self.upload(layout.pages[slots])
            slots, starts = self.upload(torch.stack((slots, starts))[..., None])
            self._places[id(layout)] = layout, slots, starts, pages
        _, slots, starts, pages = self._places[id(layout)]
        rows = starts + positions
        if pages is None:
            return slots, rows
        return pages.gather(1, rows // layout.page_size), rows % layout.page_size

    def take(self, layout: Layout, x: Tensor, positions: Tensor, heads: Tensor) -> Tensor:
        """(pairs, rows, dim)"""
        return x[(*self.locate(layout, positions), heads)].to(self.dtype)

    def of_queries(self, name: str, x: Tensor, queries: Queries) -> Tensor:
        return self.take(self.problem.layout(name, x), x, queries.positions, queries.heads)

    def own_queries(self) -> Queries:
        diagonal = self.batch.positions + self._shifts[:, None]
        return self._queries(self.positions, self.heads, (int(diagonal.min()), int(diagonal.max())))

    def own_keys(self) -> Keys:
        return self._keys(self.positions, (int(self.batch.positions.min()), int(self.batch.positions.max())))

    def keys_for(self, queries: Queries) -> Iterator[Keys]:
        """All but those that the window hides from every one of the queries."""
        left, right = self.problem.left, self.problem.right
        shortest, end = int(self._lengths_k.min()), int(self._lengths_k.max())
        first = 0 if left is None else max(0, queries.span[0] - left)
        end = end if right is None else min(end, queries.span[1] + right + 1)
        for start in range(first, end, self._others):
            stop = min(start + self._others, end)
            positions = torch.arange(start, stop, device=self.device)[None]
            beyond = positions >= self.lengths_k if stop > shortest else None
            yield self._keys(positions.minimum(self.lengths_k - 1), (start, stop - 1))._replace(beyond=beyond)

    def queries_for(self, keys: Keys) -> Iterator[Queries]:
        left, right, group = self.problem.left, self.problem.right, self.problem.group
        shortest, end = int(self._lengths_q.min()), int(self._lengths_q.max())
        least_shift, most_shift = int(self._shifts.min()), int(self._shifts.max())
        first = 0 if right is None else max(0, keys.span[0] - right - most_shift)
        end = end if left is None else min(end, keys.span[1] + left - least_shift + 1)
        for start in range(first * group, end * group, self._others):
            stop = min(start + self._others, end * group)
            rows = torch.arange(start, stop, device=self.device)[None]
            positions, heads = rows // group, self.key_heads * group + rows % group
            beyond = positions >= self.lengths_q if stop > shortest * group else None
            span = start // group + least_shift, (stop - 1) // group + most_shift
            yield self._queries(positions.minimum(self.lengths_q - 1), heads, span)._replace(beyond=beyond)

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        rotary = self.problem.rotary
        if rotary is None:
            return x
        positions = positions + self.upload(rotary.first_positions[self.batch.sequences, None])
        cos, sin = (table[positions].to(self.dtype) for table in (rotary.cos, rotary.sin))
        pairs = torch.arange(cos.shape[-1], device=self.device)
        real, imaginary = (2 * pairs, 2 * pairs + 1) if rotary.interleaved else (pairs, pairs + len(pairs))
        rotated = x.clone()
        rotated[..., real] = x[..., real] * cos - x[..., imaginary] * sin
        rotated[..., imaginary] = x[..., real] * sin + x[..., imaginary] * cos
        return rotated

    def _queries(self, positions: Tensor, heads: Tensor, span: tuple[int, int]) -> Queries:
        problem = self.problem
        q = self.take(problem.queries, problem.q, positions, heads)
        if problem.rotary is not None:
            q = self.rotated(q, positions * problem.rotary.queries_advance)
        return Queries(positions, heads, self._descaled(q, 0), positions + self.shifts, span)

    def _keys(self, positions: Tensor, span: tuple[int, int]) -> Keys:
        index = (*self.locate(self.problem.keys, positions), self.key_heads)
        k, v = (x[index].to(self.dtype) for x in (self.problem.k, self.problem.v))
        return Keys(positions, self._descaled(k, 1), self._descaled(v, 2), span)

    def _descaled(self, x: Tensor, index: int) -> Tensor:
        if self.problem.descales is None:
            return x
        factors = self.problem.descales[index][self.batch.sequences, self.batch.key_heads]
        return x * self.upload(factors.to(self.dtype))[:, None, None]
