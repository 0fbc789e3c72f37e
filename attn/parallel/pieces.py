"""What a mask leaves of one rank's queries against another's keys, as rectangles that a kernel takes.

Plain arithmetic on ranges. In every piece each query sees a key, each key is seen, and the window is
bottom-right and not negative.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from attn.parallel.layout import Layout, chunks, moved

Window: TypeAlias = tuple[int | None, int | None]
UNMASKED: Window = (None, None)
FROM_DIAGONAL: Window = (0, None)
TO_DIAGONAL: Window = (None, 0)


class Piece(NamedTuple):
    rows: range
    keys: range
    window: Window

    def at(self, row: int, key: int) -> Piece:
        return Piece(moved(self.rows, row), moved(self.keys, key), self.window)


class Mask(NamedTuple):
    """A window over whole sequences.

    One packed call has one window for all its sequences. So packed pieces keep to four: the given one,
    none, and the two sides of the diagonal.
    """

    layout: Layout
    window: Window
    packed: bool
    ranks: int

    def against_shard(self, rank: int, source: int) -> list[list[Piece]]:
        """Kernel calls for the queries of `rank` and the keys of `source`, each counted within its shard."""
        sequences = []
        start = 0
        for room, length in zip(*self.layout, strict=True):
            held = self._held(room, length, rank, start)
            if rank == source and self._is_seamless(length, rank):
                whole = range(start, start + sum(len(chunk) for chunk, _ in held))
                sequences.append([Piece(whole, whole, self.window)] if whole else [])
            else:
                sequences.append(
                    _joined(
                        piece.at(row, key)
                        for rows, row in held
                        for keys, key in self._held(room, length, source, start)
                        for piece in self._pieces(rows, keys)
                    )
                )
            start += room // self.ranks
        return self._calls(sequences)

    def against_whole(self, rank: int) -> list[list[Piece]]:
        """Kernel calls for the queries of `rank` and all keys, those being in order and without padding."""
        sequences = []
        start = key = 0
        for room, length in zip(*self.layout, strict=True):
            pieces = []
            for rows, row in self._held(room, length, rank, start):
                cut = rows.stop if self.packed else length
                for keys in (range(cut), range(cut, length)):
                    pieces += [piece.at(row, key) for piece in self._pieces(rows, keys)]
            sequences.append(_joined(pieces))
            start, key = start + room // self.ranks, key + length
        return self._calls(sequences)

    def _held(self, room: int, length: int, rank: int, start: int) -> list[tuple[range, int]]:
        """The real positions of each chunk, and what to add to them to find them in the shard."""
        front, back = chunks(room, rank, self.ranks)
        placed = ((front, start - front.start), (back, start + len(front) - back.start))
        return [(range(c.start, min(c.stop, length)), shift) for c, shift in placed if c.start < length]

    def _is_seamless(self, length: int, rank: int) -> bool:
        """The gap between a rank's two chunks makes no difference to what its own queries see."""
        left, right = self.window
        unbounded = (left is None or left >= length - 1) and (not right or right >= length - 1)
        return unbounded or rank == self.ranks - 1

    def _pieces(self, rows: range, keys: range) -> Iterator[Piece]:
        left, right = self.window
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
            yield Piece(rows, keys, self.window)
            return
        left = None if left is None or left + shift >= len(keys) - 1 else left + shift
        right = None if right is None or right - shift >= len(rows) - 1 else right - shift
        # Packed keys lie wholly before their queries or wholly after them, so one side at most is bounded.
        if self.packed and left:
            yield Piece(rows, keys[:-left], FROM_DIAGONAL)
            yield Piece(rows, keys[-left:], UNMASKED)
        elif self.packed and right:
            yield Piece(rows[:-right], keys, TO_DIAGONAL)
            yield Piece(rows[-right:], keys, UNMASKED)
        else:
            yield Piece(rows, keys, (left, right))

    def _calls(self, sequences: list[list[Piece]]) -> list[list[Piece]]:
        """Group pieces into few calls, each with one window, and with no query or key in it twice."""
        if not self.packed:
            return [[piece] for pieces in sequences for piece in pieces]
        calls: dict[tuple[Window, int], list[Piece]] = {}
        for pieces in sequences:
            placed: list[tuple[Piece, int]] = []
            for piece in pieces:
                taken = {number for other, number in placed if _collide(piece, other)}
                number = min(set(range(len(taken) + 1)) - taken)
                placed.append((piece, number))
                calls.setdefault((piece.window, number), []).append(piece)
        return list(calls.values())


def _collide(a: Piece, b: Piece) -> bool:
    pairs = ((a.rows, b.rows), (a.keys, b.keys))
    return a.window == b.window and any(x.start < y.stop and y.start < x.stop for x, y in pairs)


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Join unmasked neighbours that make a rectangle."""
    joined: list[Piece] = []
    for piece in pieces:
        while joined and piece.window == joined[-1].window == UNMASKED:
            rows, keys, _ = joined[-1]
            if not (
                (rows == piece.rows and keys.stop == piece.keys.start)
                or (keys == piece.keys and rows.stop == piece.rows.start)
            ):
                break
            joined.pop()
            piece = Piece(range(rows.start, piece.rows.stop), range(keys.start, piece.keys.stop), UNMASKED)
        joined.append(piece)
    return joined
