"""Chosen rows of attention and its gradients, for one sequence and one key head.

All arithmetic is on the host, a block at a time. It takes no GPU memory to speak of, and no setting of the
GPU's libraries can change it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..reading.layout import arange
from ..reading.problem import Problem
from .bound import Expected, Precision, WeightedSum, Weights, norm
from .scores import TANH_ERROR, Keys, Queries, Scores, aligned_positions

BLOCK = 4096


class Reference:
    def __init__(self, problem: Problem, sequence: int, key_head: int) -> None:
        self._problem, self._sequence, self._key_head = problem, sequence, key_head
        self._precision = Precision(problem.q.dtype)

    def forward(self, positions: Tensor, heads: Tensor) -> dict[str, Expected]:
        problem, precision = self._problem, self._precision
        queries = self._queries(positions, heads)

        @functools.lru_cache(maxsize=1)  # most sequences are one block, and both passes need it
        def block(start: int) -> tuple[Keys, Scores]:
            keys = self._keys(_block(start, self._length_k))
            return keys, self._scores(queries, keys)

        starts = range(0, self._length_k, BLOCK)
        lse = plain_lse = queries.q.new_full((len(heads),), -math.inf)
        if problem.sinks is not None:
            lse = plain_lse = problem.sinks.cpu().double()[heads]
        peak = torch.full_like(lse, -math.inf)
        for _, scores in map(block, starts):
            peak = peak.maximum(scores.exact.amax(1))
            lse = lse.logaddexp(scores.exact.logsumexp(1))
            plain_lse = plain_lse.logaddexp(scores.plain.logsumexp(1))
        shift = self._lse_shift(queries)
        lse_error = self._lse_error(lse, shift)
        largest = (peak - lse).exp().nan_to_num(0)
        out = WeightedSum(precision, len(heads), problem.v.shape[-1])
        sum_error, plain_error = torch.zeros_like(lse), (plain_lse - lse).abs().nan_to_num(0, 0)
        for keys, scores in map(block, reversed(starts)):
            weights = scores.weights(lse, plain_lse, lse_error)
            sum_error += weights.error.sum(1)
            plain_error = plain_error.maximum(weights.plain_error.amax(1))
            # A score's error enters twice: in its weight, and in the sum that divides all weights.
            error = 2 * weights.error + precision.weight_error(weights.exact, largest)
            out.add(weights._replace(error=error), keys.v)
        # A kernel may add up its weights after rounding them.
        lse_bound = 2 * plain_error + sum_error + lse_error + precision.roundoff
        never = torch.zeros_like(lse, dtype=torch.bool)
        return {
            "out": out.expected()._replace(overflows=never),
            "lse": Expected((lse + shift)[:, None], lse_bound, never),
        }

    def query_gradients(self, positions: Tensor, heads: Tensor) -> dict[str, Expected]:
        queries = self._queries(positions, heads)
        given = self._given(queries)
        dq = WeightedSum(self._precision, *queries.q.shape)
        for start in range(0, self._length_k, BLOCK):
            keys = self._keys(_block(start, self._length_k))
            dq.add(self._backward(queries, keys, *given)[1], keys.k)
        return {"dq": dq.expected(self._problem.scale, self._problem.dq_roundings)}

    def key_gradients(self, positions: Tensor) -> dict[str, Expected]:
        keys = self._keys(positions)
        dk, dv = WeightedSum(self._precision, *keys.k.shape), WeightedSum(self._precision, *keys.v.shape)
        for queries in self._all_queries():
            dout, *given = self._given(queries)
            weights, dscores = self._backward(queries, keys, dout, *given)
            dv.add(weights.transposed(), dout)
            dk.add(dscores.transposed(), queries.q)
        scale, roundings = self._problem.scale, self._problem.dkv_roundings
        return {"dk": dk.expected(scale, roundings), "dv": dv.expected(1.0, roundings)}

    def appended(self, positions: Tensor) -> dict[str, Expected]:
        """What the cache must hold of the new tokens at these positions."""
        problem = self._problem
        assert problem.appended is not None
        assert problem.k_new is not None
        assert problem.v_new is not None
        k, v = (
            problem.appended.take(x, self._sequence, positions, self._key_head)
            for x in (problem.k_new, problem.v_new)
        )
        never = torch.zeros_like(positions, dtype=torch.bool)
        rotation_error = 4 * self._precision.roundoff if problem.rotary else 0.0
        return {
            "k": Expected(self._rotated(k, positions), rotation_error * norm(k), never),
            "v": Expected(v, v.new_zeros(len(v)), never),
        }

    def _backward(
        self, queries: Queries, keys: Keys, dout: Tensor, lse: Tensor, delta: Tensor, delta_error: Tensor
    ) -> tuple[Weights, Weights]:
        """The weights, and the gradient of the scores before they are scaled."""
        precision, scores = self._precision, self._scores(queries, keys)
        shift = self._lse_shift(queries)
        weights = scores.weights(lse - shift, lse - shift, self._lse_error(lse, shift))
        dweights = dout @ keys.v.T
        centred = dweights - delta[:, None]
        exact = weights.exact * centred
        plain = precision.round(weights.plain * (precision.round(dweights) - delta[:, None]))
        terms = torch.outer(norm(dout) / dout.shape[1] ** 0.5, norm(keys.v)) + dweights.abs()
        error = (weights.error + weights.exact.clamp(max=precision.underflow)) * centred.abs()
        error += weights.exact * (
            terms * (precision.accumulator_error + 2 * self._problem.operand_error) + delta_error[:, None]
        )
        if scores.tanh is not None:
            square = scores.tanh.square()
            error += 2 * TANH_ERROR * square * exact.abs()
            exact, plain = exact * (1 - square), precision.round(plain * (1 - square))
        if (slope := scores.derivative) is not None:
            error = error * slope.abs() + precision.accumulator_error * exact.abs()
            exact, plain, centred = exact * slope, precision.round(plain * slope), centred * slope
        # Some kernels apply the scale before they round, and underflow that much sooner.
        error += precision.rounding_error(exact.abs(), max(1.0, 1 / (abs(self._problem.scale) or 1.0)))
        rounded = weights._replace(error=weights.error + precision.rounding_error(weights.exact))
        return rounded, Weights(exact, plain, error, weights.plain_error * centred.abs())

    def _given(self, queries: Queries) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From the output and LSE that backward is given, which may be those of a larger attention."""
        dout, out, lse = (self._take(name, queries) for name in ("dout", "out", "lse"))
        products = dout * out
        delta = products.sum(1)
        if self._problem.dlse is not None:
            delta = delta - self._take("dlse", queries)[:, 0]
        # A kernel may just as well use the output as it was before rounding.
        of_output = 2 * self._precision.roundoff + self._precision.accumulator_error
        return (
            dout,
            lse[:, 0],
            delta,
            of_output * norm(products) + self._precision.accumulator_error * delta.abs(),
        )

    def _take(self, name: str, queries: Queries) -> Tensor:
        x = getattr(self._problem, name)
        return self._problem.layout(name, x).take(x, self._sequence, queries.positions, queries.heads)

    @property
    def _length_k(self) -> int:
        return int(self._problem.keys.lengths[self._sequence])

    def _all_queries(self) -> Iterator[Queries]:
        group = self._problem.group
        count = group * int(self._problem.queries.lengths[self._sequence])
        for start in range(0, count, BLOCK):
            rows = _block(start, count)
            yield self._queries(rows // group, self._key_head * group + rows % group)

    def _queries(self, positions: Tensor, heads: Tensor) -> Queries:
        problem = self._problem
        q = problem.queries.take(problem.q, self._sequence, positions, heads)
        if problem.rotary is not None:
            q = self._rotated(q, positions * problem.rotary.queries_advance)
        return Queries(positions, heads, self._descaled(q, 0))

    def _keys(self, positions: Tensor) -> Keys:
        problem = self._problem
        k, v = (
            problem.keys.take(x, self._sequence, positions, self._key_head) for x in (problem.k, problem.v)
        )
        return Keys(positions, self._descaled(k, 1), self._descaled(v, 2))

    def _descaled(self, x: Tensor, index: int) -> Tensor:
        descales = self._problem.descales
        return x if descales is None else x * descales[index][self._sequence, self._key_head]

    def _scores(self, queries: Queries, keys: Keys) -> Scores:
        return Scores(self._problem, self._precision, self._sequence, queries, keys)

    def _lse_error(self, lse: Tensor, shift: Tensor) -> Tensor:
        return (lse.nan_to_num(0, 0, 0).abs() + 2 * shift.abs()) * self._precision.accumulator_error

    def _lse_shift(self, queries: Queries) -> Tensor:
        problem = self._problem
        if problem.alibi_slopes is None or problem.alibi_origin == "diagonal":
            return queries.q.new_zeros(len(queries.q))
        slopes = problem.alibi_slopes[self._sequence].cpu().double()[queries.heads]
        origin = queries.positions if problem.alibi_origin == "query" else 0
        return slopes * (aligned_positions(problem, self._sequence, queries.positions) - origin)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        rotary = self._problem.rotary
        if rotary is None:
            return x
        positions = positions + rotary.first_positions[self._sequence]
        cos, sin = (table[positions].cpu().double() for table in (rotary.cos, rotary.sin))
        pairs = arange(cos.shape[1])
        real, imaginary = (2 * pairs, 2 * pairs + 1) if rotary.interleaved else (pairs, pairs + len(pairs))
        rotated = x.clone()
        rotated[:, real] = x[:, real] * cos - x[:, imaginary] * sin
        rotated[:, imaginary] = x[:, real] * sin + x[:, imaginary] * cos
        return rotated


def sink_gradient(problem: Problem, head: int) -> Expected:
    """A sum over every query of the head, which needs no scores."""
    assert problem.sinks is not None
    assert problem.lse is not None
    assert problem.dout is not None
    assert problem.out is not None
    precision, sink = Precision(problem.q.dtype), float(problem.sinks[head])
    total = WeightedSum(precision, 1, 1)
    for index in problem.queries.used(problem.q).nonzero().split(BLOCK):
        slots, rows = index.unbind(1)
        dout, out, lse = (
            x[slots, rows, head].cpu().double() for x in (problem.dout, problem.out, problem.lse)
        )
        delta = (dout * out).sum(1, keepdim=True)
        if problem.dlse is not None:
            delta -= problem.dlse[slots, rows, head].cpu().double()
        weights = (sink - lse.T).exp().nan_to_num(0)  # a sink of -inf in a row that sees no key
        error = weights * precision.roundoff
        total.add(Weights(weights, precision.round(weights), error, error), -delta)
    expected = total.expected()
    return expected._replace(
        bound=expected.bound + Precision(problem.sinks.dtype).rounding_error(norm(expected.exact))
    )


def _block(start: int, length: int) -> Tensor:
    return arange(start, min(start + BLOCK, length))
