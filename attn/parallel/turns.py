"""Whose keys a rank of the ring takes at each step, and the messages that bring them.

Every kernel call makes passes over its queries, however few its keys. So two neighbours' keys share one
call where that pays. A kernel wants each sequence's keys together, and copying them there would cost what
the call saves, so each run of keys is received straight into its place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from attn.parallel.peers import Route, Run
from attn.parallel.pieces import TO_DIAGONAL, UNMASKED, Mask, Piece
from attn.spec.call import Call

# Each sequence adds messages, which the host must post (benchmarks/posting.py). The step that a pair saves
# pays for the first few. Each further one must bring enough attention to hide the host's time.
_FREE_SEQUENCES = 4
_MOST_SEQUENCES = 16
_WORK_PER_SEQUENCE = 2**35  # heads x dimension x queries x keys: about 0.8 ms for a pair on an H100


class Turn(NamedTuple):
    sources: Sequence[int]  # whose keys this rank takes
    targets: Sequence[int]  # who takes this rank's keys
    targets_sources: Sequence[int]  # this rank, and any that is paired with it


class Fetch(NamedTuple):
    """One kernel call, and where its keys come from."""

    pieces: list[Piece]  # if there are two sources, keys are counted as they lie once they have arrived
    shares: dict[int, list[Piece]]  # of each source, counted within its shard
    route: Route


def pays_to_pair(mask: Mask, call: Call) -> bool:
    """The same on all ranks."""
    if mask.ranks < 4 or mask.ranks % 2:
        return False
    # A window cuts two neighbours' keys differently. cuDNN's deterministic workspace grows with the keys,
    # so it would refuse calls that it serves one rank at a time.
    if mask.window not in (UNMASKED, TO_DIAGONAL) or call.deterministic:
        return False
    lengths = [length for length in mask.layout.lengths if length] * dense_batch(mask, call)
    work = call.heads_q * call.dim_qk * sum(length**2 for length in lengths) // mask.ranks**2
    return len(lengths) <= min(_MOST_SEQUENCES, _FREE_SEQUENCES + work // _WORK_PER_SEQUENCE)


def dense_batch(mask: Mask, call: Call) -> int:
    """A dense mask describes one sequence, which stands for the whole batch."""
    return 1 if mask.packed else call.extent.batch


def turns(rank: int, ranks: int, paired: bool) -> Iterator[Turn]:
    """A rank's steps, beginning with its own keys. A causal mask treats both ranks of another pair alike.

    Nearest ranks come first: a short window reaches no others, and so its steps overlap each other.
    A rank's partner comes last, since no block hides the last step's returning gradients.
    """
    width = 2 if paired else 1
    groups = [range(first, first + width) for first in range(0, ranks, width)]
    own, count = rank // width, len(groups)
    yield Turn([rank], [rank], [rank])
    for distance in sorted(range(1, count), key=lambda ahead: min(ahead, count - ahead)):
        yield Turn(groups[(own - distance) % count], groups[(own + distance) % count], groups[own])
    if paired:
        yield Turn([rank ^ 1], [rank ^ 1], [rank])


def fetches(mask: Mask, rank: int, sources: Sequence[int], batch: int = 1) -> list[Fetch]:
    calls = [(source, pieces) for source in sources for pieces in mask.against_shard(rank, source)]
    one_from_each_of_two = len(calls) == len(dict(calls)) == 2
    if one_from_each_of_two and _same_unmasked_rows(calls[0][1], calls[1][1]):
        return [_interleaved(dict(calls), batch)]
    return [
        Fetch(pieces, {source: pieces}, (Run(source, batch * sum(len(piece.keys) for piece in pieces)),))
        for source, pieces in calls
    ]


def _same_unmasked_rows(first: list[Piece], second: list[Piece]) -> bool:
    unmasked = first[0].window == second[0].window == UNMASKED
    return unmasked and [piece.rows for piece in first] == [piece.rows for piece in second]


def _interleaved(shares: dict[int, list[Piece]], batch: int) -> Fetch:
    pieces, sequences, start = [], [], 0
    for parts in zip(*shares.values(), strict=True):
        sequences.append([Run(source, len(part.keys)) for source, part in zip(shares, parts, strict=True)])
        keys = range(start, start + sum(len(part.keys) for part in parts))
        pieces.append(Piece(parts[0].rows, keys, UNMASKED))
        start = keys.stop
    # Unmasked keys may lie in any order. With the sources taking turns to lead, one message ends a
    # sequence and begins the next.
    runs = (
        run for index, each in enumerate(sequences * batch) for run in (each[::-1] if index % 2 else each)
    )
    messages = groupby(runs, key=lambda run: run.peer)
    return Fetch(pieces, shares, tuple(Run(peer, sum(run.tokens for run in same)) for peer, same in messages))
