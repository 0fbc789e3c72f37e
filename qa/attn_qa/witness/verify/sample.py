"""Which rows to recompute: always the ends, where indexes overflow, and some by lot."""

from __future__ import annotations

import random
from enum import Enum

from ..reading.problem import Problem

_ROWS = 24  # of each side, in each pair of a sequence and a key head
_MOST_PAIRS = 8


class Depth(Enum):
    """Beyond the pairs that are always taken, more are added until their sequences have so many rows."""

    BRIEF = 1024
    THOROUGH = 8192


def pairs(problem: Problem, lot: random.Random, depth: Depth) -> list[tuple[int, int]]:
    """Pairs of a sequence and a key head."""
    lengths_q, lengths_k = problem.queries.lengths, problem.keys.lengths
    backward, sizes, heads = problem.dout is not None, lengths_q * lengths_k, problem.k.shape[2]
    answered = (lengths_q + lengths_k * backward).nonzero()[:, 0].tolist()
    if not answered:
        return []
    attending = sizes.nonzero()[:, 0].tolist() or answered
    first, last = attending[0], attending[-1]
    longest, shortest = (
        answered[int(index)] for index in (sizes[answered].argmax(), sizes[answered].argmin())
    )
    drawn = [(lot.choice(answered), lot.randrange(heads)) for _ in range(4 * _MOST_PAIRS)]
    chosen = dict.fromkeys([(first, 0), (last, heads - 1)])
    if depth is Depth.THOROUGH:
        chosen[drawn.pop()] = None
        if sizes[longest] > sizes[[first, last]].max():
            chosen[longest, lot.randrange(heads)] = None
    costs = (lengths_k + lengths_q * (problem.group if backward else 0)).tolist()
    for pair in [(last, 0), (first, heads - 1), (shortest, lot.randrange(heads)), *drawn]:
        if len(chosen) == _MOST_PAIRS or sum(costs[sequence] for sequence, _ in chosen) >= depth.value:
            break
        chosen[pair] = None
    return list(chosen)


def rows(length: int, heads: int, lot: random.Random) -> set[tuple[int, int]]:
    """Pairs of a position and one of `heads` heads."""
    count = length * heads
    if count <= _ROWS:
        return {divmod(index, heads) for index in range(count)}
    ends = {(position, head) for position in (0, length - 1) for head in (0, heads - 1)}
    # One from each equal stretch, so that no long run of rows goes unseen.
    stretches = _ROWS - len(ends)
    drawn = (lot.randrange(count * i // stretches, count * (i + 1) // stretches) for i in range(stretches))
    return ends | {divmod(index, heads) for index in drawn}
