"""Judge an output under dropout, whose mask cannot be drawn again. On average it is the plain output.

Along the exact row `e`, a row's error is a sum of independent terms, one for each key. Key j's has a range
of at most `weight * |v| * |e| / keep`. In units of `|e|` times the root of the summed squares of
`weight * |v|`, the squared ranges of a row add up to at most `1 / keep²`. Hoeffding's inequality then
bounds the sum over a head's rows, whatever the values are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..reading.problem import Problem
from .bound import Expected, norm
from .sample import Batch

_CHANCE = 1e-15  # that a right head is called wrong
_PROBABILITY_ERROR = 2.0**-5  # Kernels draw few bits, and round the probability to as little as sixteenths.


def tendencies(problem: Problem, actual: Tensor, expected: Expected) -> tuple[Tensor, Tensor, Tensor]:
    """In those units, each row's error along the exact row, the bias that it may have, and its size."""
    assert expected.spread is not None
    sizes = norm(expected.exact)
    along = ((actual - expected.exact) * expected.exact).sum(-1) / sizes
    bias = (_PROBABILITY_ERROR * sizes + 4 * expected.bound) / (1 - problem.dropout)
    error, allowed, size = (torch.nan_to_num(x / expected.spread, 0, 0, 0) for x in (along, bias, sizes))
    return error, allowed, size


def judge_heads(problem: Problem, batch: Batch, found: Tensor) -> tuple[list[str], int]:
    """The heads that are wrong, and the number of those that would be if their output were zero."""
    by_head = (len(batch.sequences), -1, problem.group)
    error, allowed, size = (found * batch.wanted).view(3, *by_head).sum(2)
    rows = batch.wanted.view(by_head).sum(1).double()
    bound = allowed + (rows * math.log(2 / _CHANCE) / 2).sqrt() / (1 - problem.dropout)
    biased = [
        f"({int(batch.sequences[pair])}, {int(batch.heads[pair, head])}) is "
        f"{float(1 + error[pair, head] / size[pair, head]):.2f} times"
        for pair, head in (error.abs() > bound).nonzero().tolist()
    ]
    return biased, int((size > bound).sum())
