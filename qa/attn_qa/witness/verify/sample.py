"""Which rows to recompute: some of every head of every sequence, with its ends, where indexes overflow."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading.layout import arange, integers
from ..reading.problem import Problem

_WIDEST_FIRST_STRETCH = 64  # No kernel's tile of queries or keys has fewer than this in a large call.
# A check recomputes about so many scores, so it takes every row of a call that has no more.
_SCORES_AT_FIRST_ON_A_GPU, _SCORES = 2**25, 2**21
_SHORT = 64  # Sequences up to this length are batched together.
_ROWS_IN_A_BATCH = 2**17


class Depth(Enum):
    FIRST = "a row of every 64"
    LATER = "a few rows"
    EVERY_ROW = "every row"


class Batch(NamedTuple):
    """Some rows of some pairs of a sequence and a key head, on the host."""

    sequences: Tensor  # (pairs,)
    key_heads: Tensor
    positions: Tensor  # (pairs, rows), roughly ascending
    heads: Tensor
    wanted: Tensor  # False where a row only fills the batch up

    def part(self, pairs: slice | Tensor, rows: slice = slice(None)) -> Batch:
        positions, heads, wanted = (x[pairs, rows] for x in (self.positions, self.heads, self.wanted))
        return Batch(self.sequences[pairs], self.key_heads[pairs], positions, heads, wanted)

    def only(self, chosen: Tensor) -> Batch:
        """The rows that are True in `chosen`, moved to the front."""
        pairs = chosen.any(1)
        batch, chosen = self.part(pairs), chosen[pairs]
        order = (~chosen).byte().argsort(dim=1, stable=True)[:, : int(chosen.sum(1).max())]
        positions, heads, wanted = (x.gather(1, order) for x in (batch.positions, batch.heads, chosen))
        return Batch(batch.sequences, batch.key_heads, positions, heads, wanted)


def one_row(sequence: int, key_head: int, position: int, head: int) -> Batch:
    positions = integers([position])[None]
    wanted = torch.ones_like(positions, dtype=torch.bool)
    return Batch(integers([sequence]), integers([key_head]), positions, integers([head])[None], wanted)


class Sampler:
    def __init__(
        self, problem: Problem, seed: int, depth: Depth, pair: tuple[int, int] | None = None
    ) -> None:
        """`pair` limits the sample to one sequence and key head."""
        self._problem, self._pair = problem, pair
        self._generator = torch.Generator("cpu").manual_seed(seed)
        scores = int((problem.queries.lengths * problem.keys.lengths).sum()) * problem.q.shape[2]
        allowed = _SCORES_AT_FIRST_ON_A_GPU if problem.q.is_cuda and depth is Depth.FIRST else _SCORES
        stretch = max(1, -(-scores // allowed))
        widest = {Depth.FIRST: _WIDEST_FIRST_STRETCH, Depth.LATER: stretch, Depth.EVERY_ROW: 1}[depth]
        self._stretch, self._groups = min(stretch, widest), similar_sequences(problem)

    def batches(self, lengths: Tensor, heads: int) -> Iterator[Batch]:
        """Rows of the side whose sequences have these `lengths`, and so many `heads` for each key head."""
        key_heads = self._problem.k.shape[2]
        for sequences in self._groups:
            sequences = sequences[lengths[sequences] > 0]
            pairs = torch.cartesian_prod(sequences, arange(key_heads))
            if self._pair is not None:
                pairs = pairs[(pairs == integers(list(self._pair))).all(1)]
            if len(pairs):
                stretches = -(-int(lengths[pairs[:, 0]].max()) // self._stretch)
                at_once = in_whole_sequences(_ROWS_IN_A_BATCH // (stretches * heads), self._problem)
                for part in pairs.split(at_once):
                    yield self._draw(part[:, 0], part[:, 1], lengths[part[:, 0]], stretches, heads)

    def _draw(
        self, sequences: Tensor, key_heads: Tensor, lengths: Tensor, stretches: int, heads: int
    ) -> Batch:
        """Each head draws its own row from each stretch."""
        shape, lengths = (len(sequences), stretches, heads), lengths[:, None, None]
        starts = arange(stretches)[:, None] * self._stretch
        room = (lengths - starts).clamp(max=self._stretch).expand(shape)
        positions, wanted = starts.expand(shape), room > 0
        if self._stretch > 1:
            lots = torch.randint(2**31, shape, generator=self._generator, device="cpu")
            positions = positions + lots % room.clamp(min=1)
            last = (lengths - 1).expand(-1, 1, heads)
            first_is_new, last_is_new = (
                positions[:, :1] > 0,
                ~(wanted & (positions == last)).any(1, keepdim=True),
            )
            positions = torch.cat((torch.zeros_like(last), positions, last), 1)
            wanted = torch.cat((first_is_new, wanted, last_is_new), 1)
        positions = positions.minimum(lengths - 1)
        its_heads = (key_heads[:, None, None] * heads + arange(heads)).expand_as(positions)
        return Batch(sequences, key_heads, positions.flatten(1), its_heads.flatten(1), wanted.flatten(1))


def in_whole_sequences(pairs: int, problem: Problem) -> int:
    """At most so many pairs, but one at least. Parts of that size are slices of a dense call's tensors."""
    key_heads: int = problem.k.shape[2]
    if pairs >= key_heads:
        return pairs - pairs % key_heads
    return max((each for each in range(1, pairs + 1) if key_heads % each == 0), default=1)


def similar_sequences(problem: Problem) -> list[Tensor]:
    """Groups whose lengths are within a factor of two on each side. Empty sides are apart."""
    if problem.queries.is_even and problem.keys.is_even:
        return [arange(len(problem.queries.lengths))]

    def size_class(lengths: Tensor) -> Tensor:
        return lengths.clamp(min=_SHORT).double().log2().ceil().long() * (lengths > 0)

    classes = size_class(problem.queries.lengths) * 64 + size_class(problem.keys.lengths)
    return [(classes == each).nonzero()[:, 0] for each in classes.unique()]
