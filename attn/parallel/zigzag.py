"""The zigzag layout: which rank holds which token.

Each sequence is cut into twice as many chunks as there are ranks. Rank r holds the r-th chunk from the
front and the r-th from the back, so a causal mask leaves all ranks the same amount of work.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attn.spec.lengths import Packing


class Zigzag(NamedTuple):
    """Whole sequences: the tokens that each takes up with its padding, and how many at its front are real."""

    widths: tuple[int, ...]
    lengths: tuple[int, ...]

    @staticmethod
    def dense(length: int, ranks: int) -> Zigzag:
        if length % multiple_for(ranks):
            raise ValueError(
                f"a sequence of {length} tokens cannot be split over {ranks} ranks: its length must be a "
                f"multiple of {multiple_for(ranks)}. ContextParallel(pad=True) pads packed sequences, "
                "which are those given with cu_seqlens, and strategy='documents' takes them as they are"
            )
        return Zigzag((length,), (length,))

    @staticmethod
    def packed(packing: Packing, tokens: int, ranks: int, pad: bool) -> Zigzag:
        """`tokens` counts the whole input. It tells the last sequence's width when `packing` has starts."""
        lengths, starts = read(packing)
        multiple = multiple_for(ranks)
        if starts:
            if starts[0] or starts[-1] + lengths[-1] > tokens:
                raise ValueError(
                    f"with context parallelism, sequences must begin at token 0 and end by token {tokens}; "
                    f"these run from {starts[0]} to {starts[-1] + lengths[-1]}"
                )
            widths = tuple(stop - start for start, stop in pairwise((*starts, tokens)))
        else:
            widths = tuple(length + -length % multiple for length in lengths) if pad else lengths
        for index, width in enumerate(widths):
            if width % multiple:
                advice = "move the next start" if starts else "use ContextParallel(pad=True)"
                raise ValueError(
                    f"sequence {index} takes up {width} tokens, which cannot be split over {ranks} ranks: "
                    f"make it a multiple of {multiple}, or {advice}"
                )
        return Zigzag(widths, lengths)

    def share(self, ranks: int) -> Zigzag:
        """One rank's part of every sequence, padding included."""
        widths = tuple(width // ranks for width in self.widths)
        return Zigzag(widths, widths)


def read(packing: Packing) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The lengths and starts that the queries and the keys share."""
    query, key = packing.packed_sides()
    if query.host_cu is None:
        raise ValueError("context parallelism plans on the host: build the attn.Packing before capturing")
    if (query.host_cu, query.host_starts) != (key.host_cu, key.host_starts):
        raise ValueError(
            f"context parallelism serves self-attention only, but {query.argument} and {key.argument} "
            "describe different sequences"
        )
    return tuple(query.host_lengths), query.host_starts


def multiple_for(ranks: int) -> int:
    return 1 if ranks == 1 else 2 * ranks


def chunks(width: int, rank: int, ranks: int) -> tuple[range, range]:
    """The positions within one sequence that `rank` holds."""
    if ranks == 1:
        return range(width), range(width, width)
    size = width // (2 * ranks)
    return range(rank * size, (rank + 1) * size), range(width - (rank + 1) * size, width - rank * size)


def indices(spans: Iterable[range]) -> Tensor:
    """The members of `spans`, end to end, on the host."""
    bounds = torch.tensor([(span.start, len(span)) for span in spans], dtype=torch.int64, device="cpu")
    starts, lengths = bounds.view(-1, 2).unbind(1)
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


def moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


class Order(NamedTuple):
    """Between the real tokens of whole sequences, and all ranks' shards laid end to end."""

    to_shards: Tensor  # any valid token stands in for padding
    to_whole: Tensor
    is_padding: Tensor | None


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # autograd saves these, perhaps long after they were cached
def order_of(layout: Zigzag, ranks: int, device: torch.device) -> Order:
    starts = _starts(layout.widths)
    held = indices(
        moved(chunk, start)
        for rank in range(ranks)
        for start, width in zip(starts, layout.widths, strict=True)
        for chunk in chunks(width, rank, ranks)
    )
    place = torch.empty_like(held).index_copy_(0, held, torch.arange(len(held), device="cpu"))
    if layout.lengths == layout.widths:
        return Order(held.to(device), place.to(device), None)
    place = place[indices(range(start, start + n) for start, n in zip(starts, layout.lengths, strict=True))]
    source = torch.full_like(held, -1).index_copy_(0, place, torch.arange(len(place), device="cpu"))
    return Order(source.clamp(min=0).to(device), place.to(device), (source < 0).to(device))


def _starts(widths: Sequence[int]) -> list[int]:
    return [0, *accumulate(widths)][:-1]
