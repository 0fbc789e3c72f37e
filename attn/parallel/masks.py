"""What a mask leaves of one rank's queries against another's keys, as rectangles that a kernel takes.

Plain arithmetic on ranges. In every rectangle each query sees a key, each key is seen, and the window is
bottom-right and not negative.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from attn.parallel.zigzag import Zigzag, chunks, moved

Window: TypeAlias = tuple[int | None, int | None]
UNMASKED: Window = (None, None)
FROM_DIAGONAL: Window = (0, None)
TO_DIAGONAL: Window = (None, 0)


class Rectangle(NamedTuple):
    rows: range
    keys: range
    window: Window

    def at(self, row: int, key: int) -> Rectangle:
        return Rectangle(moved(self.rows, row), moved(self.keys, key), self.window)


class ZigzagMask(NamedTuple):
    """A window over whole sequences.

    One packed call has one window for all its sequences. So packed rectangles keep to four: the given one,
    none, and the two sides of the diagonal.
    """

    layout: Zigzag
    window: Window
    packed: bool
    ranks: int

    @property
    def digest(self) -> int:
        return hash(self.layout)

    def against_shard(self, rank: int, source: int) -> list[list[Rectangle]]:
        """Kernel calls for the queries of `rank` and the keys of `source`, each counted within its shard."""
        sequences = []
        start = 0
        for width, length in zip(*self.layout, strict=True):
            held = self._held(width, length, rank, start)
            if rank == source and self._is_seamless(length, rank):
                whole = range(start, start + sum(len(chunk) for chunk, _ in held))
                sequences.append([Rectangle(whole, whole, self.window)] if whole else [])
            else:
                sequences.append(
                    join_neighbours(
                        rectangle.at(row, key)
                        for rows, row in held
                        for keys, key in self._held(width, length, source, start)
                        for rectangle in visible(rows, keys, self.window, self.packed)
                    )
                )
            start += width // self.ranks
        return self._calls(sequences)

    def against_whole(self, rank: int) -> list[list[Rectangle]]:
        """Kernel calls for the queries of `rank` and all keys, those being in order and without padding."""
        sequences = []
        start = key = 0
        for width, length in zip(*self.layout, strict=True):
            rectangles = []
            for rows, row in self._held(width, length, rank, start):
                cut = rows.stop if self.packed else length
                for keys in (range(cut), range(cut, length)):
                    rectangles += [
                        rectangle.at(row, key) for rectangle in visible(rows, keys, self.window, self.packed)
                    ]
            sequences.append(join_neighbours(rectangles))
            start, key = start + width // self.ranks, key + length
        return self._calls(sequences)

    def _held(self, width: int, length: int, rank: int, start: int) -> list[tuple[range, int]]:
        """The real positions of each chunk, and what to add to them to find them in the shard."""
        front, back = chunks(width, rank, self.ranks)
        placed = ((front, start - front.start), (back, start + len(front) - back.start))
        return [(range(c.start, min(c.stop, length)), shift) for c, shift in placed if c.start < length]

    def _is_seamless(self, length: int, rank: int) -> bool:
        """The gap between a rank's two chunks makes no difference to what its own queries see."""
        left, right = self.window
        unbounded = (left is None or left >= length - 1) and (not right or right >= length - 1)
        return unbounded or rank == self.ranks - 1

    def _calls(self, sequences: list[list[Rectangle]]) -> list[list[Rectangle]]:
        """Group rectangles into few calls, each with one window, and with no query or key in it twice."""
        if not self.packed:
            return [[rectangle] for rectangles in sequences for rectangle in rectangles]
        calls: dict[tuple[Window, int], list[Rectangle]] = {}
        for rectangles in sequences:
            placed: list[tuple[Rectangle, int]] = []
            for rectangle in rectangles:
                taken = {number for other, number in placed if _collide(rectangle, other)}
                number = min(set(range(len(taken) + 1)) - taken)
                placed.append((rectangle, number))
                calls.setdefault((rectangle.window, number), []).append(rectangle)
        return list(calls.values())


def visible(rows: range, keys: range, window: Window, packed: bool) -> Iterator[Rectangle]:
    """What `window` shows of `keys` to `rows`, both being positions in one sequence."""
    left, right = window
    if right is not None:
        rows = range(max(rows.start, keys.start - right), rows.stop)
        keys = range(keys.start, min(keys.stop, rows.stop + right))
    if left is not None:
        rows = range(rows.start, min(rows.stop, keys.stop + left))
        keys = range(max(keys.start, rows.start - left), keys.stop)
    if not rows or not keys:
        return
    shift = keys.stop - rows.stop
    if shift == 0:
        yield Rectangle(rows, keys, window)
        return
    left = None if left is None or left + shift >= len(keys) - 1 else left + shift
    right = None if right is None or right - shift >= len(rows) - 1 else right - shift
    # Packed keys lie wholly before their queries or wholly after them, so one side at most is bounded.
    if packed and left:
        yield Rectangle(rows, keys[:-left], FROM_DIAGONAL)
        yield Rectangle(rows, keys[-left:], UNMASKED)
    elif packed and right:
        yield Rectangle(rows[:-right], keys, TO_DIAGONAL)
        yield Rectangle(rows[-right:], keys, UNMASKED)
    else:
        yield Rectangle(rows, keys, (left, right))


def cuts_of(window: Window) -> list[Window]:
    """The windows of packed rectangles whose keys lie apart from their queries."""
    left, right = window
    return [UNMASKED, *[FROM_DIAGONAL] * (left is not None), *[TO_DIAGONAL] * bool(right)]


def _collide(a: Rectangle, b: Rectangle) -> bool:
    pairs = ((a.rows, b.rows), (a.keys, b.keys))
    return a.window == b.window and any(x.start < y.stop and y.start < x.stop for x, y in pairs)


def join_neighbours(rectangles: Iterable[Rectangle]) -> list[Rectangle]:
    """Join unmasked neighbours that make a rectangle."""
    joined: list[Rectangle] = []
    for rectangle in rectangles:
        while joined and rectangle.window == joined[-1].window == UNMASKED:
            rows, keys, _ = joined[-1]
            if not (
                (rows == rectangle.rows and keys.stop == rectangle.keys.start)
                or (keys == rectangle.keys and rows.stop == rectangle.rows.start)
            ):
                break
            joined.pop()
            rectangle = Rectangle(
                range(rows.start, rectangle.rows.stop), range(keys.start, rectangle.keys.stop), UNMASKED
            )
        joined.append(rectangle)
    return joined
