"""Pair each run of the other side with those of a block's own rows that the window does not hide from it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from torch import Tensor

from .blocks import Block, Keys, Queries

ALL = slice(None)
Edge = tuple[slice, slice]
"""Of a tile's queries and keys. Outside these, the window hides nothing."""


def key_tiles(block: Block, queries: Queries) -> Iterator[tuple[slice, Queries, Keys, Edge | None]]:
    """With their place among the block's own `queries`, some of those, and a run of keys."""
    problem = block.problem
    if not block.is_worth_cutting(int(problem.keys.lengths.max())):
        for keys in block.keys_for(queries):
            yield ALL, queries, keys, None
        return
    reach = _Reach(block.own_diagonals(), before=problem.right, after=problem.left)
    for keys in block.keys_for(queries, reach.count):
        rows, edge = reach.of(keys.span)
        if rows.start < rows.stop:
            positions, heads, q, diagonal = (x[:, rows] for x in queries[:4])
            yield rows, Queries(positions, heads, q, diagonal, reach.span(rows)), keys, (edge, ALL)


def query_tiles(block: Block, keys: Keys) -> Iterator[tuple[slice, Queries, Keys, Edge | None]]:
    """With their place among the block's own `keys`, a run of queries, and some of those keys."""
    problem = block.problem
    if not block.is_worth_cutting(int(problem.queries.lengths.max()) * problem.group):
        for queries in block.queries_for(keys):
            yield ALL, queries, keys, None
        return
    reach = _Reach(block.batch.positions, before=problem.left, after=problem.right)
    for queries in block.queries_for(keys, reach.count):
        rows, edge = reach.of(queries.span)
        if rows.start < rows.stop:
            positions, k, v = (x[:, rows] for x in keys[:3])
            yield rows, queries, Keys(positions, k, v, reach.span(rows)), (ALL, edge)


def part(x: Tensor, rows: slice) -> Tensor:
    """A view of these rows of each pair."""
    return x if rows is ALL else x[:, rows]


class _Reach:
    """A row at `x` meets one of the other side at `y` if `y - before <= x <= y + after`."""

    def __init__(self, places: Tensor, before: int | None, after: int | None) -> None:
        """`places` is (pairs, rows), on the host. They may be in any order, and had best ascend."""
        self._before, self._after = before, after
        self._highest_so_far: list[int] = places.amax(0).cummax(0).values.tolist()
        self._lowest_to_come: list[int] = places.amin(0).flip(0).cummin(0).values.flip(0).tolist()

    def of(self, span: tuple[int, int]) -> tuple[slice, slice]:
        """The rows that may meet some of the span, and those among them that may miss some."""
        lowest, highest = span
        first, end = 0, len(self._highest_so_far)
        if self._before is not None:
            first = bisect_left(self._highest_so_far, lowest - self._before)
        if self._after is not None:
            end = bisect_right(self._lowest_to_come, highest + self._after)
        edge = ALL
        if self._after is None and self._before is not None:
            edge = slice(max(0, bisect_left(self._lowest_to_come, highest - self._before) - first))
        if self._before is None and self._after is not None:
            edge = slice(max(0, bisect_right(self._highest_so_far, lowest + self._after) - first), None)
        return slice(first, end), edge

    def count(self, span: tuple[int, int]) -> int:
        rows, _ = self.of(span)
        return max(0, int(rows.stop - rows.start))

    def span(self, rows: slice) -> tuple[int, int]:
        return self._lowest_to_come[rows.start], self._highest_so_far[rows.stop - 1]
