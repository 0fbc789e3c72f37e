"""Recompute rows quickly, with only the part of their bound that takes no more passes over the scores.

That part is never more than the whole bound. So a row within it is right, and reference.py judges the rest.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .blocks import Block, Queries
from .bound import INDEPENDENT_MARGIN, Expected, Precision, norm, with_roundings
from .given import Given, given_to, lse_error, lse_shift, shifted
from .scores import LogSum, exact_scores, operand_error
from .tiles import ALL, key_tiles, part, query_tiles


class Softmax:
    """Adds up weights block by block, each time in units of the largest so far."""

    def __init__(self, block: Block, queries: Queries) -> None:
        self._peak = queries.q.new_full(queries.heads.shape, torch.finfo(block.dtype).min)
        self.total = torch.zeros_like(self._peak)
        if block.problem.sinks is not None:
            self.add(block.upload(block.problem.sinks)[queries.heads, None].to(block.dtype))

    def add(self, scores: Tensor, rows: slice = ALL) -> Tensor:
        """Turns the scores into weights, in place. Returns the factor by which earlier sums shrink."""
        before = part(self._peak, rows)
        peak = before.maximum(scores.amax(-1))
        fade = (before - peak).exp_()
        before.copy_(peak)
        part(self.total, rows).mul_(fade).add_(scores.sub_(peak[..., None]).exp_().sum(-1))
        return fade

    @property
    def lse(self) -> LogSum:
        return LogSum(self._peak, self.total.log())


def forward(block: Block) -> dict[str, Expected]:
    precision, queries = block.precision, block.own_queries()
    softmax = Softmax(block, queries)
    out = queries.q.new_zeros(*queries.heads.shape, block.problem.v.shape[3])
    variance = torch.zeros_like(softmax.total)
    for rows, some, keys, edge in key_tiles(block, queries):
        weights, _ = exact_scores(block, some, keys, edge)
        fade = softmax.add(weights, rows)
        part(out, rows).mul_(fade[..., None]).baddbmm_(weights, keys.v)
        added = _times(_square_(weights), _square_(norm(keys.v)))
        part(variance, rows).mul_(_square_(fade)).add_(added)
        del weights
    total = softmax.total.clamp(min=1)  # It is less only in a row that sees no key.
    out, spread = out.div_(total[..., None]), variance.sqrt() / total
    lse, shift = softmax.lse.total, lse_shift(block, queries)
    if _keeps_allowance(block):
        of_weights = (precision.weight_roundoff + 4 * operand_error(block)) * spread
        of_lse = torch.full_like(lse, -precision.accumulator_error)
    else:
        of_lse = lse_error(block, lse, shift)
        of_weights = (precision.weight_roundoff + 2 * _score_error(block, of_lse)) * spread
    return {
        "out": _expected(precision, out, of_weights, block.lengths_k)._replace(spread=spread),
        "lse": Expected(shifted(lse, shift), precision.roundoff + of_lse),
    }


def query_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, precision, queries = block.problem, block.precision, block.own_queries()
    given = given_to(block, queries, lse)
    dq = torch.zeros_like(queries.q)
    mass, of_scores, of_delta = queries.q.new_zeros(3, *queries.heads.shape)
    for rows, some, keys, edge in key_tiles(block, queries):
        scores, slope = exact_scores(block, some, keys, edge)
        rest = None if given.lse.rest is None else part(given.lse.rest, rows)
        weights = LogSum(part(given.lse.peak, rows), rest).subtract_from(scores).exp_()
        part(mass, rows).add_(weights.sum(-1))
        weights = weights if slope is None else weights.mul_(slope)
        dscores = _centred(block, part(given.dout, rows), part(given.delta, rows), keys.v).mul_(weights)
        part(dq, rows).baddbmm_(dscores, keys.k)
        sizes = _square_(norm(keys.k))
        part(of_scores, rows).add_(_times(_square_(dscores), sizes))
        part(of_delta, rows).add_(_times(_square_(weights), sizes))
        del scores, weights, dscores
    relative, delta_error = _errors_of_backward(block, given)
    spread = (_square_(relative) * of_scores + _square_(delta_error) * of_delta).sqrt()
    expected = _expected(precision, dq.mul_(problem.scale), spread * abs(problem.scale), block.lengths_k)
    return {
        "dq": with_roundings(expected, problem.dq_roundings),
        "weights": Expected(excess_weight(mass, given), precision.roundoff + given.lse_error),
    }


def key_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, precision, keys = block.problem, block.precision, block.own_keys()
    dk, dv = torch.zeros_like(keys.k), torch.zeros_like(keys.v)
    of_dk, of_dv = keys.k.new_zeros(2, *keys.positions.shape)
    for rows, queries, some, edge in query_tiles(block, keys):
        given, sizes = given_to(block, queries, lse), norm(queries.q)
        relative, delta_error = _errors_of_backward(block, given)
        scores, slope = exact_scores(block, queries, some, edge)
        weights = given.lse.subtract_from(scores).exp_()
        part(dv, rows).baddbmm_(weights.mT, given.dout)
        dscores = _centred(block, given.dout, given.delta, some.v).mul_(weights)
        part(of_dv, rows).add_(_times(_square_(weights).mT, _square_(relative * norm(given.dout))))
        if slope is not None:
            dscores.mul_(slope)
            weights.mul_(_square_(slope))
        part(dk, rows).baddbmm_(dscores.mT, queries.q)
        of_scores = _times(_square_(dscores).mT, _square_(relative * sizes))
        part(of_dk, rows).add_(of_scores).add_(_times(weights.mT, _square_(delta_error * sizes)))
        del scores, weights, dscores, given
    count = block.lengths_q * problem.group
    expected = {
        "dk": _expected(precision, dk.mul_(problem.scale), of_dk.sqrt() * abs(problem.scale), count),
        "dv": _expected(precision, dv, of_dv.sqrt(), count),
    }
    return {name: with_roundings(each, problem.dkv_roundings) for name, each in expected.items()}


def excess_weight(mass: Tensor, given: Given) -> Tensor:
    """The logarithm of a row's sum of weights, where that is over 1 and a gradient goes through them."""
    return (mass.clamp(1, torch.finfo(mass.dtype).max).log() * given.dout.any(-1))[..., None]


def _centred(block: Block, dout: Tensor, delta: Tensor, v: Tensor) -> Tensor:
    """The weights' gradient, less its mean. Under dropout, the most that it can be: only bounds use it."""
    dweights, delta = dout.bmm(v.mT), delta[..., None]
    if block.problem.dropout:
        return dweights.abs_().div_(1 - block.problem.dropout).add_(delta.abs())
    return dweights.sub_(delta)


def _keeps_allowance(block: Block) -> bool:
    """What a kernel is allowed for its float32 scores is then left out of the bound, to cover our own.

    Not under dropout, where these bounds are the only ones.
    """
    return block.dtype != torch.float64 and not block.problem.dropout


def _errors_of_backward(block: Block, given: Given) -> tuple[Tensor, Tensor]:
    """What each query's weights are allowed in proportion, and its dout·out outright."""
    if not _keeps_allowance(block):
        return block.precision.roundoff + _score_error(block, given.lse_error), given.delta_error
    share = (1 - given.lse_error).clamp_(
        min=0
    )  # Our weights may be that much too large, and the bound with them.
    return (block.precision.roundoff + 2 * operand_error(block)) * share, given.delta_error * share


def _score_error(block: Block, of_lse: Tensor) -> Tensor:
    """The least relative error that the reference allows a weight, before it is rounded."""
    return (of_lse + (block.precision.product_error + 2 * operand_error(block))).clamp(max=1)


def _expected(precision: Precision, exact: Tensor, of_weights: Tensor, terms: Tensor) -> Expected:
    relative = precision.roundoff + precision.summation_error(terms)
    underflow = precision.underflow * math.sqrt(exact.shape[-1])
    return Expected(exact, INDEPENDENT_MARGIN * of_weights + relative * norm(exact) + underflow)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return matrices.bmm(vectors.unsqueeze(2)).squeeze(2)


def _square_(x: Tensor) -> Tensor:
    """In place. `square_` is a power, whose many kernels a GPU would first have to load."""
    return x.mul_(x)
