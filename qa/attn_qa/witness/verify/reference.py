"""Rows of attention and its gradients in float64, each with its whole bound. Only this finds a row wrong."""

from __future__ import annotations

import math

import torch

from ..reading.problem import Problem
from .blocks import Block, Keys, Queries
from .bound import Expected, Precision, WeightedSum, Weights, norm
from .given import Given, given_to, lse_error, lse_shift, shifted
from .scores import TANH_ERROR, LogSum, Scores, outer
from .screen import Softmax, excess_weight

_TOKENS_AT_ONCE = 2**14


def forward(block: Block) -> dict[str, Expected]:
    precision, queries = block.precision, block.own_queries()
    softmax, plain_softmax = Softmax(block, queries), Softmax(block, queries)
    peak = torch.full_like(softmax.total, -math.inf)
    for keys in block.keys_for(queries):
        scores = Scores(block, queries, keys)
        peak = peak.maximum(scores.exact.amax(-1))
        softmax.add(scores.exact)
        plain_softmax.add(scores.plain)
    lse, plain_lse, shift = softmax.lse, plain_softmax.lse, lse_shift(block, queries)
    of_lse = lse_error(block, lse.total, shift)
    largest = lse.subtract_from(peak[..., None]).exp()
    out = WeightedSum(precision, peak, block.problem.v.shape[3])
    sum_error, plain_error = torch.zeros_like(peak), (plain_lse.total - lse.total).abs().nan_to_num(0, 0)
    for keys in block.keys_for(queries):
        weights = Scores(block, queries, keys).weights(lse, plain_lse, of_lse)
        sum_error += weights.error.sum(-1)
        plain_error = plain_error.maximum(weights.plain_error.amax(-1))
        # A score's error enters twice: in its weight, and in the sum that divides all weights.
        error = 2 * weights.error + precision.weight_error(weights.exact, largest)
        out.add(weights._replace(error=error), keys.v)
    # A kernel may add up its weights after rounding them.
    lse_bound = 2 * plain_error + sum_error + of_lse + precision.roundoff
    return {
        "out": out.expected(block.lengths_k)._replace(overflows=None),
        "lse": Expected(shifted(lse.total, shift), lse_bound),
    }


def query_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, queries = block.problem, block.own_queries()
    given = given_to(block, queries, lse)
    dq = WeightedSum(block.precision, given.delta, queries.q.shape[-1])
    mass, allowance = torch.zeros_like(given.delta), torch.zeros_like(given.delta)
    for keys in block.keys_for(queries):
        weights, dscores = _backward(block, queries, keys, given)
        dq.add(dscores, keys.k)
        mass += weights.exact.sum(-1)
        # Forward may have been plain attention, whose LSE is off by its scores' rounding.
        allowance += (weights.error + 4 * weights.plain_error).sum(-1)
    assert problem.lse is not None
    stored = given.lse.peak.nan_to_num(0, 0, 0).abs() * torch.finfo(problem.lse.dtype).eps
    bound = allowance / mass.clamp(min=1) + given.lse_error + stored + block.precision.roundoff
    return {
        "dq": dq.expected(block.lengths_k, problem.scale, problem.dq_roundings),
        "weights": Expected(excess_weight(mass, given), bound),
    }


def key_gradients(block: Block, lse: LogSum) -> dict[str, Expected]:
    problem, keys = block.problem, block.own_keys()
    dk, dv = (WeightedSum(block.precision, x[..., 0], x.shape[-1]) for x in (keys.k, keys.v))
    for queries in block.queries_for(keys):
        given = given_to(block, queries, lse)
        weights, dscores = _backward(block, queries, keys, given)
        dv.add(weights.transposed(), given.dout)
        dk.add(dscores.transposed(), queries.q)
    count, roundings = block.lengths_q * problem.group, problem.dkv_roundings
    return {"dk": dk.expected(count, problem.scale, roundings), "dv": dv.expected(count, 1.0, roundings)}


def appended(block: Block) -> dict[str, Expected]:
    """What the cache must hold of the new tokens. The block's positions count from the first of them."""
    problem = block.problem
    assert problem.appended is not None
    assert problem.k_new is not None
    assert problem.v_new is not None
    k, v = (
        block.take(problem.appended, x, block.positions, block.heads) for x in (problem.k_new, problem.v_new)
    )
    rotation_error = 4 * block.precision.roundoff if problem.rotary else 0.0
    return {
        "k": Expected(block.rotated(k, block.positions), rotation_error * norm(k)),
        "v": Expected(v, torch.zeros_like(v[..., 0])),
    }


def _backward(block: Block, queries: Queries, keys: Keys, given: Given) -> tuple[Weights, Weights]:
    """The weights, and the gradient of the scores before they are scaled."""
    problem, precision, scores = block.problem, block.precision, Scores(block, queries, keys)
    weights = scores.weights(given.lse, given.lse, given.lse_error)
    dweights, delta = given.dout @ keys.v.mT, given.delta[..., None]
    centred = dweights - delta
    exact = weights.exact * centred
    plain = precision.round(weights.plain * (precision.round(dweights) - delta))
    terms = outer(norm(given.dout) / given.dout.shape[-1] ** 0.5, norm(keys.v)) + dweights.abs()
    error = (weights.error + weights.exact.clamp(max=precision.underflow)) * centred.abs()
    relative = precision.accumulator_error + 2 * problem.operand_error
    error += weights.exact * (terms * relative + given.delta_error[..., None])
    apart = None
    if problem.dlse is not None and problem.dlse_apart:
        apart = weights.exact * block.of_queries("dlse", problem.dlse, queries)
    if scores.tanh is not None:
        square = scores.tanh.square()
        apart = None if apart is None else apart * (1 - square)
        error += 2 * TANH_ERROR * square * exact.abs()
        exact, plain = exact * (1 - square), precision.round(plain * (1 - square))
    if (slope := scores.derivative) is not None:
        error = error * slope.abs() + precision.accumulator_error * exact.abs()
        exact, plain, centred = exact * slope, precision.round(plain * slope), centred * slope
    # Some kernels apply the scale before they round, and underflow that much sooner.
    for share in (exact,) if apart is None else (exact - apart, apart):  # two may all but cancel
        error += precision.rounding_error(share.abs(), max(1.0, 1 / (abs(problem.scale) or 1.0)))
    rounded = weights._replace(error=weights.error + precision.rounding_error(weights.exact))
    return rounded, Weights(exact, plain, error, weights.plain_error * centred.abs())


def sink_gradients(problem: Problem, lse: LogSum) -> Expected:
    """(heads, 1, 1). Each is a sum over every query of its head, which needs no scores."""
    assert problem.sinks is not None
    assert problem.dout is not None
    assert problem.out is not None
    precision, sinks = Precision(problem.q.dtype), problem.sinks.to(problem.q.device).double()[:, None]
    total = WeightedSum(precision, sinks, 1)
    tokens = problem.queries.used(problem.q).nonzero()
    for index in tokens.split(max(1, _TOKENS_AT_ONCE // len(sinks))):
        slots, rows = index.to(problem.q.device).unbind(1)
        delta = (problem.dout[slots, rows].double() * problem.out[slots, rows].double()).sum(-1, keepdim=True)
        if problem.dlse is not None:
            delta -= problem.dlse[slots, rows]
        # A sink of -inf, in a row that sees no key, has no weight.
        weights = sinks - lse.peak[slots, rows].double() - (0 if lse.rest is None else lse.rest[slots, rows])
        weights = weights.exp().nan_to_num(0).permute(1, 2, 0)
        error = weights * precision.roundoff
        total.add(Weights(weights, precision.round(weights), error, error), -delta.transpose(0, 1))
    expected = total.expected(sinks.new_tensor(len(tokens)))
    stored = Precision(problem.sinks.dtype).rounding_error(norm(expected.exact))
    return expected._replace(bound=expected.bound + stored)
