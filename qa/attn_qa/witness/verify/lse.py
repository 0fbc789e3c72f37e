"""The LSE by which backward is judged.

It is the one that backward was given, so that a step of a ring is judged like any other call. But beside a
bias like -1e9 that number has lost the sum of its row's weights, and the gradients that follow are wrong.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..reading.problem import Problem
from .blocks import Block, blocks
from .bound import Precision
from .sample import Depth, Sampler
from .scores import LogSum, exact_scores
from .screen import Softmax
from .tiles import key_tiles

_COARSE_STEP = 2.0**-7  # between neighbouring values of an LSE: more than bfloat16's rounding of a weight


def lse_of_backward(problem: Problem, memory: int) -> LogSum:
    assert problem.dout is not None
    given, step = problem.lse, Precision(problem.q.dtype).accumulator_step
    if given is None:
        peak = problem.q.new_zeros((*problem.q.shape[:3], 1), dtype=torch.float64)
        return _recomputed(problem, peak, None, memory)
    if problem.unread or not _may_be_coarse(problem):
        return LogSum(given)
    coarse = (given < -_COARSE_STEP / step) & given.isfinite()
    if not coarse.any():
        return LogSum(given)
    return _recomputed(problem, given.to(torch.float64, copy=True), coarse, memory)


def _recomputed(problem: Problem, peak: Tensor, coarse: Tensor | None, memory: int) -> LogSum:
    """Every row; or those that are `coarse`, and through which a gradient goes."""
    assert problem.dout is not None
    layout = problem.layout("lse", peak)
    ceiling = torch.full_like(peak, math.inf, dtype=torch.float32) if _may_be_coarse(problem) else None
    found = LogSum(peak, torch.zeros_like(peak), ceiling)
    has_gradient = None if coarse is None else problem.dout.any(-1)
    for batch in Sampler(problem, 0, Depth.EVERY_ROW).batches(problem.queries.lengths, problem.group):
        if coarse is not None and has_gradient is not None:
            whole = Block(problem, batch, torch.float64, 1)
            chosen = coarse[(*whole.locate(layout, whole.positions), whole.heads)][..., 0]
            chosen &= has_gradient[(*whole.locate(problem.queries, whole.positions), whole.heads)]
            if not (chosen := chosen.cpu() & batch.wanted).any():
                continue
            batch = batch.only(chosen)
        for _, block in blocks(problem, batch, torch.float64, memory, careful=False):
            own, index = _whole_lse(block), (*block.locate(layout, block.positions), block.heads)
            # In a ring, the row's weight may lie with other keys.
            is_elsewhere = own.peak < peak[index][..., 0] * (1 + block.precision.accumulator_error)
            for table, x in zip(found, own, strict=True):
                if table is not None and x is not None:
                    x = x[..., None].to(table.dtype)
                    table[index] = x if coarse is None else table[index].where(is_elsewhere[..., None], x)
    return found


def _whole_lse(block: Block) -> LogSum:
    queries = block.own_queries()
    exact, in_float32 = Softmax(block, queries), Softmax(block, queries)
    for rows, some, keys, edge in key_tiles(block, queries):
        scores, _ = exact_scores(block, some, keys, edge)
        if _may_be_coarse(block.problem):
            in_float32.add(scores.float().double(), rows)
        exact.add(scores, rows)
    is_coarse = (exact.lse.peak < -_COARSE_STEP / block.precision.accumulator_step) & (in_float32.total > 0)
    return exact.lse._replace(ceiling=(-in_float32.total.log()).where(is_coarse, math.inf))


def _may_be_coarse(problem: Problem) -> bool:
    return problem.bias is not None or problem.score_mod is not None
