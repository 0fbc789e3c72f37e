"""Which rows to recompute: always the ends, where indexes overflow, and some by lot."""

from __future__ import annotations

import random

from .problem import Problem

_ROWS = 24  # of each side, in each pair of a sequence and a key head
_MOST_PAIRS = 8
_ROWS_READ = 2**14  # beyond the first four pairs, more are taken only while the sequences are short


def pairs(problem: Problem, lot: random.Random) -> list[tuple[int, int]]:
    """Pairs of a sequence and a key head."""
    lengths_q, lengths_k = problem.queries.lengths, problem.keys.lengths
    backward = problem.dout is not None
    answered = (lengths_q + lengths_k * backward).nonzero()[:, 0]
    if not len(answered):
        return []
    cost = lengths_k + lengths_q * (problem.group if backward else 0)
    attending = (lengths_q * lengths_k).nonzero()[:, 0]
    candidates = attending if len(attending) else answered
    first, last, heads = int(candidates[0]), int(candidates[-1]), problem.k.shape[2]
    sizes = (lengths_q * lengths_k)[answered]

    def drawn() -> tuple[int, int]:
        return int(answered[lot.randrange(len(answered))]), lot.randrange(heads)

    longest, shortest = (int(answered[index]) for index in (sizes.argmax(), sizes.argmin()))
    chosen = dict.fromkeys([(first, 0), (last, heads - 1), (longest, lot.randrange(heads)), drawn()])
    more = [(last, 0), (first, heads - 1), (shortest, lot.randrange(heads))]
    for pair in more + [drawn() for _ in range(4 * _MOST_PAIRS)]:
        if len(chosen) == _MOST_PAIRS or sum(int(cost[sequence]) for sequence, _ in chosen) > _ROWS_READ:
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
