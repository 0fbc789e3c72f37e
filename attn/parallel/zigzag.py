"""The zigzag layout: which rank holds which token.

Each sequence is cut into twice as many chunks as there are ranks. Rank r holds the r-th chunk from the
front and the r-th from the back, so a causal mask leaves all ranks the same amount of work.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

from attn.parallel.sharding import Layout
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

    def spread(self, ranks: int) -> Layout:
        shards: list[list[range]] = [[] for _ in range(ranks)]
        for start, width, length in zip(accumulate(self.lengths, initial=0), *self, strict=False):
            for rank, spans in enumerate(shards):
                for chunk in chunks(width, rank, ranks):
                    real = range(start + min(chunk.start, length), start + min(chunk.stop, length))
                    spans += filter(None, (real, range(len(real) - len(chunk), 0)))
        return Layout(shards)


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


def moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
