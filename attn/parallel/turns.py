"""Whose keys a rank of the ring takes at each step, and the messages that bring them.

Every kernel call makes passes over its queries, however few its keys. So two neighbours' keys share one
call where that pays. A kernel wants each sequence's keys together, and copying them there would cost what
the call saves, so each run of keys is received straight into its place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from attn.call import Call
from attn.parallel.peers import Route, Run
from attn.parallel.pieces import TO_DIAGONAL, UNMASKED, Mask, Piece

# Of heads x dimension x queries x keys. On an H100, this much attention lasts about as long as the host
# takes to post the messages that one more sequence adds to a pair.
WORK_PER_SEQUENCE = 2**33


class Turn(NamedTuple):
    sources: Sequence[int]  # whose keys this rank takes
    targets: Sequence[int]  # who takes this rank's keys
    senders: Sequence[int]  # the sources of those targets: this rank, and any that is paired with it


class Fetch(NamedTuple):
    """One kernel call, and where its keys come from."""

    pieces: list[Piece]  # if there are two sources, keys are counted as they lie once they have arrived
    shares: dict[int, list[Piece]]  # of each source, counted within its shard
    route: Route


def may_pair(mask: Mask) -> bool:
    """A window cuts two neighbours' keys differently, and in an odd ring one rank would have no partner."""
    return mask.window in (UNMASKED, TO_DIAGONAL) and mask.ranks > 2 and mask.ranks % 2 == 0


def pays_to_pair(mask: Mask, call: Call) -> bool:
    """The same on all ranks. Each sequence after the first adds messages, which the compute must hide."""
    lengths = [length for length in mask.layout.lengths if length] * copies(mask, call)
    work = call.heads_q * call.dim_qk * sum(length**2 for length in lengths) // mask.ranks**2
    return may_pair(mask) and work >= (len(lengths) - 1) * WORK_PER_SEQUENCE


def copies(mask: Mask, call: Call) -> int:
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
    if len(calls) == len(dict(calls)) == 2 and _same_unmasked_rows(calls[0][1], calls[1][1]):
        return [_joined(dict(calls), batch)]
    return [
        Fetch(pieces, {source: pieces}, (Run(source, batch * sum(len(piece.keys) for piece in pieces)),))
        for source, pieces in calls
    ]


def _same_unmasked_rows(first: list[Piece], second: list[Piece]) -> bool:
    unmasked = first[0].window == second[0].window == UNMASKED
    return unmasked and [piece.rows for piece in first] == [piece.rows for piece in second]


def _joined(shares: dict[int, list[Piece]], batch: int) -> Fetch:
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
