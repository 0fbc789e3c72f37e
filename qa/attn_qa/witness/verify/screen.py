"""Recompute rows quickly, with only the part of their bound that takes no more passes over the scores.

That part is never more than the whole bound. So a row within it is right, and reference.py judges the rest.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .blocks import Block, Queries
from .bound import INDEPENDENT_MARGIN, Expected, Precision, norm, with_roundings
from .given import Given, given_to, lse_error, lse_shift
from .scores import LogSum, exact_scores, operand_error


class Softmax:
    """Adds up weights block by block, each time in units of the largest so far."""

    def __init__(self, block: Block, queries: Queries) -> None:
        self._peak = queries.q.new_full(queries.heads.shape, torch.finfo(block.dtype).min)
        self.total = torch.zeros_like(self._peak)
        if block.problem.sinks is not None:
            self.add(block.upload(block.problem.sinks)[queries.heads, None].to(block.dtype))

    def add(self, scores: Tensor) -> Tensor:
        """Turns the scores into weights, in place. Returns the factor by which earlier sums shrink."""
        peak = self._peak.maximum(scores.amax(-1))
        fade = (self._peak - peak).exp_()
        self._peak, self.total = peak, self.total * fade + scores.sub_(peak[..., None]).exp_().sum(-1)
        return fade

    @property
    def lse(self) -> LogSum:
        return LogSum(self._peak, self.total.log())


def forward(block: Block) -> dict[str, Expected]:
    precision, queries = block.precision, block.own_queries()
    softmax = Softmax(block, queries)
    out = queries.q.new_zeros(*queries.heads.shape, block.problem.v.shape[3])
    variance = torch.zeros_like(softmax.total)
    for keys in block.keys_for(queries):
        weights, _ = exact_scores(block, queries, keys)
        fade = softmax.add(weights)
        out.mul_(fade[..., None]).baddbmm_(weights, keys.v)
        variance = variance * fade.square() + _times(weights.square_(), norm(keys.v).square())
        del weights
    total = softmax.total.clamp(min=1)  # It is less only in a row that sees no key.
    out, spread = out.div_(total[..., None]), variance.sqrt() / total
    lse, shift = softmax.lse.total, lse_shift(block, queries)
    of_lse = lse_error(block, lse, shift)
    of_weights = (precision.weight_roundoff + 2 * _score_error(block, of_lse)) * spread
    return {
        "out": _expected(precision, out, of_weights, block.lengths_k)._replace(spread=spread),
        "lse": Expected((lse + shift)[..., None], precision.roundoff + of_lse),
    }


def query_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, precision, queries = block.problem, block.precision, block.own_queries()
    given = given_to(block, queries, lse)
    dq = torch.zeros_like(queries.q)
    mass, of_scores, of_delta = queries.q.new_zeros(3, *queries.heads.shape)
    for keys in block.keys_for(queries):
        scores, slope = exact_scores(block, queries, keys)
        weights = given.lse.subtract_from(scores).exp_()
        mass += weights.sum(-1)
        weights = weights if slope is None else weights.mul_(slope)
        dscores, sizes = _centred(block, given, keys.v).mul_(weights), norm(keys.k).square()
        dq.baddbmm_(dscores, keys.k)
        of_scores += _times(dscores.square_(), sizes)
        of_delta += _times(weights.square_(), sizes)
        del scores, weights, dscores
    relative = precision.roundoff + _score_error(block, given.lse_error)
    spread = (relative.square() * of_scores + given.delta_error.square() * of_delta).sqrt()
    expected = _expected(precision, dq * problem.scale, spread * abs(problem.scale), block.lengths_k)
    return {
        "dq": with_roundings(expected, problem.dq_roundings),
        "weights": Expected(excess_weight(mass, given), precision.roundoff + given.lse_error),
    }


def key_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, precision, keys = block.problem, block.precision, block.own_keys()
    dk, dv = torch.zeros_like(keys.k), torch.zeros_like(keys.v)
    of_dk, of_dv = keys.k.new_zeros(2, *keys.positions.shape)
    for queries in block.queries_for(keys):
        given, sizes = given_to(block, queries, lse), norm(queries.q)
        relative = precision.roundoff + _score_error(block, given.lse_error)
        scores, slope = exact_scores(block, queries, keys)
        weights = given.lse.subtract_from(scores).exp_()
        dv.baddbmm_(weights.mT, given.dout)
        dscores = _centred(block, given, keys.v).mul_(weights)
        of_dv += _times(weights.square_().mT, (relative * norm(given.dout)).square())
        if slope is not None:
            dscores.mul_(slope)
            weights.mul_(slope.square_())
        dk.baddbmm_(dscores.mT, queries.q)
        of_dk += _times(dscores.square_().mT, (relative * sizes).square())
        of_dk += _times(weights.mT, (given.delta_error * sizes).square())
        del scores, weights, dscores
    count = block.lengths_q * problem.group
    expected = {
        "dk": _expected(precision, dk * problem.scale, of_dk.sqrt() * abs(problem.scale), count),
        "dv": _expected(precision, dv, of_dv.sqrt(), count),
    }
    return {name: with_roundings(each, problem.dkv_roundings) for name, each in expected.items()}


def excess_weight(mass: Tensor, given: Given) -> Tensor:
    """The logarithm of a row's sum of weights, where that is over 1 and a gradient goes through them."""
    return (mass.clamp(1, torch.finfo(mass.dtype).max).log() * given.dout.any(-1))[..., None]


def _centred(block: Block, given: Given, v: Tensor) -> Tensor:
    """The weights' gradient, less its mean. Under dropout, the most that it can be: only bounds use it."""
    dweights, delta = given.dout @ v.mT, given.delta[..., None]
    if block.problem.dropout:
        return dweights.abs_().div_(1 - block.problem.dropout).add_(delta.abs())
    return dweights.sub_(delta)


def _score_error(block: Block, of_lse: Tensor) -> Tensor:
    """The least relative error that the reference allows a weight, before it is rounded."""
    return (of_lse + block.precision.product_error + 2 * operand_error(block)).clamp(max=1)


def _expected(precision: Precision, exact: Tensor, of_weights: Tensor, terms: Tensor) -> Expected:
    relative = precision.roundoff + precision.summation_error(terms)
    underflow = precision.underflow * math.sqrt(exact.shape[-1])
    return Expected(exact, INDEPENDENT_MARGIN * of_weights + relative * norm(exact) + underflow)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]
