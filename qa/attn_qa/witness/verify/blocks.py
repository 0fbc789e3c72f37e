"""Bring a sample's rows, and those that they attend to, onto the device in blocks of bounded size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading import matmul
from ..reading.layout import Layout, arange
from ..reading.problem import Problem
from .bound import Precision
from .sample import Batch, in_whole_sequences

MEMORY = 200 * 2**20  # for one check's blocks. Its results and cuBLAS's workspace fit in the rest of 256 MiB.
_CAREFUL_ROWS = (
    512  # of one pair at once. Fewer would be read more often, and more would waste a causal mask.
)
_FEWEST_OTHERS = 64
_BESIDE_A_ROW = 24  # numbers: its indexes, norms and errors
_GOOD_OTHERS = 512  # With fewer at a time, the running sums would be as much work as the scores.
_SCORES_WORTH_CUTTING = 2**22  # Fewer take less time than the host needs to skip some.
_GROWTH = (3, 2, 1.5)  # of a run that few own rows see. Other sizes would each need memory of their own.
_LARGE = 2**20  # elements of q or k. Below that the host is slower than float64.
_FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


SeenBy = Callable[[tuple[int, int]], int]
"""From a span of the other side, how many own rows of each pair have scores with it."""


class Queries(NamedTuple):
    """Each tensor begins with (pairs, queries)."""

    positions: Tensor
    heads: Tensor
    q: Tensor
    diagonal: Tensor  # the key that each lines up with
    span: tuple[int, int]  # the lowest and highest of those
    beyond: Tensor | None = None  # True past the end of its sequence, where the last row is repeated
    run: range | None = None  # The positions, if it has every head's row of each.


class Keys(NamedTuple):
    positions: Tensor
    k: Tensor
    v: Tensor
    span: tuple[int, int]
    beyond: Tensor | None = None


class _Rectangle(NamedTuple):
    """Pairs that a slice of a tensor holds: the same key heads of neighbouring slots."""

    slots: slice
    start: int
    key_heads: range


def widest_fast_dtype(q: Tensor) -> torch.dtype:
    is_slow = q.is_cuda and torch.cuda.get_device_capability(q.device) not in _FAST_FLOAT64
    return torch.float32 if is_slow and q.element_size() <= 2 else torch.float64


def screening_dtype(problem: Problem) -> torch.dtype:
    """In float32, plain scores of 16-bit input are off by less than the screen leaves out of the bound."""
    q = problem.q
    is_plain = problem.bias is None and problem.alibi_slopes is None and not problem.score_mod
    is_large = max(q.numel(), problem.k.numel()) > _LARGE
    # Under dropout the screen's rows can find a head wrong, and none is judged again.
    if is_large and is_plain and q.element_size() <= 2 and not (problem.dropout or matmul.float32_error(q)):
        return torch.float32
    return widest_fast_dtype(q)


def blocks(
    problem: Problem, batch: Batch, dtype: torch.dtype, memory: int, *, careful: bool
) -> Iterator[tuple[tuple[slice, slice], Block]]:
    """Each with its place in the batch. Its own rows take at most a third of the memory."""
    numbers = _numbers_for_a_score(problem, dtype, careful=careful)
    room, width = memory / dtype.itemsize, problem.k.shape[3] + problem.v.shape[3]
    for_a_row = (10 if careful else 2) * width + _BESIDE_A_ROW
    pairs, all_rows = batch.positions.shape
    rows = max(1, min(all_rows, int(room / 3 / max(for_a_row, numbers * _FEWEST_OTHERS))))
    rows = min(rows, _CAREFUL_ROWS) if careful else rows
    beside_scores = 2.5 * width + _BESIDE_A_ROW
    for_rows, for_each_other = rows * for_a_row, rows * numbers + beside_scores
    longest = int(problem.keys.lengths[batch.sequences].max())
    if problem.dout is not None:
        longest = max(longest, int(problem.queries.lengths[batch.sequences].max()) * problem.group)
    for_a_pair = for_rows + max(2 * for_rows, min(longest, _GOOD_OTHERS) * for_each_other)
    at_once = min(pairs, in_whole_sequences(int(room / for_a_pair), problem))
    others = max(1, int((room / at_once - for_rows) / for_each_other))
    if longest > others > _FEWEST_OTHERS:
        others -= others % _FEWEST_OTHERS  # Products of aligned sizes are faster.
    if at_once == pairs and rows == all_rows:
        yield (slice(None), slice(None)), Block(problem, batch, dtype, others, beside_scores / numbers)
        return
    for first_pair in range(0, pairs, at_once):
        for first_row in range(0, all_rows, rows):
            place = slice(first_pair, first_pair + at_once), slice(first_row, first_row + rows)
            yield place, Block(problem, batch.part(*place), dtype, others, beside_scores / numbers)


def _numbers_for_a_score(problem: Problem, dtype: torch.dtype, *, careful: bool) -> float:
    """How many of that dtype are held at once, with the indexes and masks."""
    has_one_mask = None in (problem.left, problem.right) and problem.queries.is_even and problem.keys.is_even
    masks = (1 if has_one_mask and not problem.chunk else 5) / dtype.itemsize
    # In the screen, backward's second tile comes when the masks have gone.
    numbers = 26 + (problem.dout is not None) if careful else 1 + max(masks, problem.dout is not None)
    numbers += 3 * bool(problem.softcap) + 3 * (problem.alibi_slopes is not None)
    indexes = 7 * (problem.bias is not None) + 24 * bool(problem.mask_mod or problem.score_mod)
    return float(numbers + indexes * 8 / dtype.itemsize)


class Block:
    """A part of a batch. Its own rows are queries or keys, and the other side comes `others` at a time."""

    def __init__(
        self, problem: Problem, batch: Batch, dtype: torch.dtype, others: int, overhead: float = math.inf
    ) -> None:
        """Each of the other side takes as much memory as its scores with `overhead` more rows would."""
        self._overhead = overhead
        self.problem, self.batch, self.dtype, self._others = problem, batch, dtype, others
        self.precision, self.device = Precision(problem.q.dtype), problem.q.device
        self._lengths_q = problem.queries.lengths[batch.sequences]
        self._lengths_k = problem.keys.lengths[batch.sequences]
        self._shifts = (self._lengths_k - self._lengths_q) * problem.bottom_right
        facts = (batch.sequences, batch.key_heads, self._lengths_q, self._lengths_k, self._shifts)
        self.sequences, self.key_heads, self.lengths_q, self.lengths_k, self.shifts = self.upload(
            torch.stack(facts)[..., None]
        ).unbind()
        self.positions, self.heads = self.upload(torch.stack((batch.positions, batch.heads))).unbind()
        # By a layout's id, so each holds its layout.
        self._places: dict[int, tuple[Layout, Tensor, Tensor, Tensor | None]] = {}
        self._rectangles: dict[int, tuple[Layout, _Rectangle | None]] = {}

    def upload(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=True)

    def locate(self, layout: Layout, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The slots and rows of positions that are (pairs, any)."""
        if layout.is_even:
            return self.sequences, positions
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

    def take_run(self, layout: Layout, x: Tensor, run: range, heads: int) -> Tensor | None:
        """As `take`, for positions that every pair has, and all its `heads`. None unless a slice has them."""
        if id(layout) not in self._rectangles:
            self._rectangles[id(layout)] = layout, _rectangle(layout, self.batch)
        if (rectangle := self._rectangles[id(layout)][1]) is None:
            return None
        slots, start, key_heads = rectangle
        x = x[slots, start + run.start : start + run.stop, key_heads.start * heads : key_heads.stop * heads]
        x = x.view(slots.stop - slots.start, len(run), len(key_heads), heads, x.shape[3]).transpose(1, 2)
        x = x.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return x.view(len(x) * len(key_heads), len(run) * heads, x.shape[4])

    def of_queries(self, name: str, x: Tensor, queries: Queries) -> Tensor:
        return self._of_queries(
            self.problem.layout(name, x), x, queries.positions, queries.heads, queries.run
        )

    def own_diagonals(self) -> Tensor:
        """On the host."""
        return self.batch.positions + self._shifts[:, None]

    def own_queries(self) -> Queries:
        return self._queries(self.positions, self.heads, _span(self.own_diagonals()))

    def own_keys(self) -> Keys:
        return self._keys(self.positions, _span(self.batch.positions))

    def is_worth_cutting(self, longest: int) -> bool:
        """Whether to look for own rows that the window hides from runs of another side of that length."""
        has_window = self.problem.left is not None or self.problem.right is not None
        return has_window and self.positions.numel() * min(longest, self._others) >= _SCORES_WORTH_CUTTING

    def keys_for(self, queries: Queries, seen_by: SeenBy | None = None) -> Iterator[Keys]:
        """All but those that the window hides from every one of the queries."""
        left, right = self.problem.left, self.problem.right
        shortest, end = _span(self._lengths_k)
        start = 0 if left is None else max(0, queries.span[0] - left)
        end = end if right is None else min(end, queries.span[1] + right + 1)
        while start < end:
            stop = min(start + self._run_length((start, end - 1), seen_by), end)
            positions, span = torch.arange(start, stop, device=self.device)[None], (start, stop - 1)
            if stop <= shortest:
                yield self._keys(positions, span, range(start, stop))
            else:
                beyond = positions >= self.lengths_k
                yield self._keys(positions.minimum(self.lengths_k - 1), span)._replace(beyond=beyond)
            start = stop

    def queries_for(self, keys: Keys, seen_by: SeenBy | None = None) -> Iterator[Queries]:
        """The last come first. They see the most keys, so the later tiles fit into the memory of theirs."""
        left, right, group = self.problem.left, self.problem.right, self.problem.group
        (shortest, end), (least_shift, most_shift) = _span(self._lengths_q), _span(self._shifts)
        first = 0 if right is None else max(0, keys.span[0] - right - most_shift)
        end = end if left is None else min(end, keys.span[1] + left - least_shift + 1)
        most = self._others if seen_by is None else int(self._others * max(_GROWTH))
        all_heads, stop = self.heads_of_a_run(group, max(1, min(most // group, end - first))), end
        while stop > first:
            rows = self._run_length((first + least_shift, stop - 1 + most_shift), seen_by)
            run = range(max(first, stop - max(1, rows // group)), stop)
            positions, heads = self.positions_of_a_run(run, group), all_heads[:, : len(run) * group]
            span = run.start + least_shift, stop - 1 + most_shift
            if stop <= shortest:
                yield self._queries(positions, heads, span, run)
            else:
                beyond = positions >= self.lengths_q
                yield self._queries(positions.minimum(self.lengths_q - 1), heads, span)._replace(
                    beyond=beyond
                )

            stop = run.start

    def _run_length(self, rest: tuple[int, int], seen_by: SeenBy | None) -> int:
        """Where fewer own rows see the `rest` of the other side, more of that fit into the same memory."""
        if seen_by is None or self._overhead == math.inf:
            return self._others
        room = (self.positions.shape[1] + self._overhead) / (seen_by(rest) + self._overhead)
        return int(self._others * next((each for each in _GROWTH if each <= room), 1))

    def positions_of_a_run(self, run: range, heads: int) -> Tensor:
        """(1, rows): each position, once for each of a key head's `heads`."""
        positions = torch.arange(run.start, run.stop, device=self.device)
        return positions[:, None].expand(-1, heads).reshape(1, -1)

    def heads_of_a_run(self, heads: int, length: int) -> Tensor:
        """(pairs, rows)"""
        if heads == 1:
            return self.key_heads.expand(-1, length)
        return self.upload(self.batch.key_heads[:, None] * heads + arange(heads)).repeat(1, length)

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

    def _of_queries(
        self, layout: Layout, x: Tensor, positions: Tensor, heads: Tensor, run: range | None
    ) -> Tensor:
        taken = None if run is None else self.take_run(layout, x, run, self.problem.group)
        return self.take(layout, x, positions, heads) if taken is None else taken

    def _queries(
        self, positions: Tensor, heads: Tensor, span: tuple[int, int], run: range | None = None
    ) -> Queries:
        problem = self.problem
        q = self._of_queries(problem.queries, problem.q, positions, heads, run)
        if problem.rotary is not None:
            q = self.rotated(q, positions * problem.rotary.queries_advance)
        return Queries(positions, heads, self._descaled(q, 0), positions + self.shifts, span, run=run)

    def _keys(self, positions: Tensor, span: tuple[int, int], run: range | None = None) -> Keys:
        problem = self.problem
        k, v = (
            None if run is None else self.take_run(problem.keys, x, run, 1) for x in (problem.k, problem.v)
        )
        if k is None or v is None:
            index = (*self.locate(problem.keys, positions), self.key_heads)
            k, v = (x[index].to(self.dtype) for x in (problem.k, problem.v))
        return Keys(positions, self._descaled(k, 1), self._descaled(v, 2), span)

    def _descaled(self, x: Tensor, index: int) -> Tensor:
        if self.problem.descales is None:
            return x
        factors = self.problem.descales[index][self.batch.sequences, self.batch.key_heads]
        return x * self.upload(factors.to(self.dtype))[:, None, None]


def _span(x: Tensor) -> tuple[int, int]:
    lowest, highest = x.aminmax()
    return int(lowest), int(highest)


def _rectangle(layout: Layout, batch: Batch) -> _Rectangle | None:
    if layout.pages is not None:
        return None
    slots, starts = layout.slots[batch.sequences].tolist(), layout.starts[batch.sequences].tolist()
    heads = batch.key_heads.tolist()
    slot_range, head_range = range(slots[0], slots[-1] + 1), range(heads[0], heads[-1] + 1)
    if len(set(starts)) > 1 or len(slot_range) * len(head_range) != len(heads):
        return None
    if list(zip(slots, heads, strict=True)) != list(itertools.product(slot_range, head_range)):
        return None
    return _Rectangle(slice(slot_range.start, slot_range.stop), starts[0], head_range)
