"""The scores and softmax weights of some queries against some keys of one sequence, in float64."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading.problem import Problem
from ..reading.scalar_function import ScalarFunction
from .bound import Precision, Weights, norm

TANH_ERROR = 2.0**-10  # twice the stated relative error of the GPU's fast tanh


class Queries(NamedTuple):
    positions: Tensor
    heads: Tensor
    q: Tensor


class Keys(NamedTuple):
    positions: Tensor
    k: Tensor
    v: Tensor


class Scores:
    """Each is (queries, keys), and -inf where the key is hidden."""

    def __init__(
        self, problem: Problem, precision: Precision, sequence: int, queries: Queries, keys: Keys
    ) -> None:
        self._precision = precision
        products = queries.q @ keys.k.T
        exact = products * problem.scale
        plain = precision.round(precision.round(products) * problem.scale)
        # A dot product's rounding errors go by the size of its terms, even where these cancel.
        terms = torch.outer(norm(queries.q) * (abs(problem.scale) / keys.k.shape[1] ** 0.5), norm(keys.k))
        operand_error = precision.roundoff if problem.rotary else problem.operand_error
        relative = precision.accumulator_error + 2 * operand_error
        error = (terms + exact.abs() + 1) * (precision.product_error + 2 * operand_error)
        self.tanh = None
        if problem.softcap:
            self.tanh = torch.tanh(exact / problem.softcap)
            exact = self.tanh * problem.softcap
            plain = precision.round(precision.round(torch.tanh(plain / problem.softcap)) * problem.softcap)
            error += TANH_ERROR * exact.abs()
        diagonal = aligned_positions(problem, sequence, queries.positions)[:, None]
        if (bias := _bias(problem, sequence, queries, keys, diagonal)) is not None:
            exact, plain = exact + bias, precision.round(plain + bias)
            error += bias.nan_to_num(0, 0, 0).abs() * relative
        hidden = _hidden(problem, diagonal, keys.positions)
        self.derivative: Tensor | None = None  # of the score_mod
        if problem.mask_mod:
            hidden = _hidden_by(problem.mask_mod, _indexes(sequence, queries, keys), hidden)
        if problem.score_mod:
            # It is not asked about a hidden key, where its tables may have no entry.
            seen = torch.ones_like(exact, dtype=torch.bool) if hidden is None else ~hidden
            indexes = _indexes(sequence, queries, keys)[:, seen]
            if problem.dout is not None:
                self.derivative = torch.zeros_like(exact)
                self.derivative[seen] = problem.score_mod.derivative(exact[seen], *indexes)
            before = torch.cat((exact[seen], plain[seen], (exact + error)[seen]))
            after, plain_after, moved = (
                problem.score_mod(before, *indexes.repeat(1, 3)).double().tensor_split(3)
            )
            exact[seen], plain[seen] = after, precision.round(plain_after)
            error[seen] = ((moved - after).abs() + (after.abs() + 1) * relative).nan_to_num(0, 0, 0)
        # Where plain attention overflows it sets no standard, and only the floor is left.
        plain = torch.where(plain.isfinite(), plain, exact)
        if hidden is not None:
            exact, plain = exact.masked_fill(hidden, -math.inf), plain.masked_fill(hidden, -math.inf)
        self.exact, self.plain, self._error = exact, plain, error

    def weights(self, lse: Tensor, plain_lse: Tensor, lse_error: Tensor) -> Weights:
        """Their error is that of the scores alone: the weights are not yet rounded."""
        logits = _minus(self.exact, lse)
        exact = logits.exp()
        plain = _minus(self.plain, plain_lse).minimum(logits.clamp(min=0)).exp()
        highest = (logits + self._error + lse_error[:, None]).minimum(logits.clamp(min=0) + 1).exp()
        plain_error = (self.exact.abs() * self._precision.roundoff).clamp(max=1) * exact
        return Weights(exact, self._precision.round(plain), highest - exact, plain_error)


def aligned_positions(problem: Problem, sequence: int, positions: Tensor) -> Tensor:
    """The key that each query lines up with."""
    if not problem.bottom_right:
        return positions
    return positions + (problem.keys.lengths[sequence] - problem.queries.lengths[sequence])


def _minus(scores: Tensor, lse: Tensor) -> Tensor:
    """A hidden key stays hidden, whatever marks the LSE of a row that sees no key."""
    return (scores - lse[:, None]).masked_fill_(scores == -math.inf, -math.inf)


def _indexes(sequence: int, queries: Queries, keys: Keys) -> Tensor:
    """(4, queries, keys): each pair's sequence, head, query and key."""
    columns = (
        keys.positions.new_tensor(sequence),
        queries.heads[:, None],
        queries.positions[:, None],
        keys.positions,
    )
    return torch.stack(torch.broadcast_tensors(*columns))


def _bias(problem: Problem, sequence: int, queries: Queries, keys: Keys, diagonal: Tensor) -> Tensor | None:
    bias = None
    if problem.bias is not None:
        index = queries.heads[:, None], queries.positions[:, None], keys.positions
        bias = problem.bias[sequence][index].cpu().double()
        is_boolean = problem.bias.dtype == torch.bool
        bias = bias.log() if is_boolean else bias.masked_fill(bias <= problem.bias_hides_from, -math.inf)
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes[sequence].cpu().double()[queries.heads]
        behind = diagonal - keys.positions
        alibi = -slopes[:, None] * (behind.abs() if problem.alibi_origin == "diagonal" else behind)
        bias = alibi if bias is None else bias + alibi
    return bias


def _hidden(problem: Problem, diagonal: Tensor, positions: Tensor) -> Tensor | None:
    hidden = None
    if problem.right is not None:
        hidden = positions - diagonal > problem.right
    if problem.left is not None:
        hidden = _either(hidden, diagonal - positions > problem.left)
    if problem.chunk:
        hidden = _either(hidden, positions // problem.chunk != diagonal // problem.chunk)
    return hidden


def _hidden_by(mask_mod: ScalarFunction, indexes: Tensor, hidden: Tensor | None) -> Tensor:
    seen = mask_mod(*indexes.flatten(1)).bool().view(indexes.shape[1:])
    return _either(hidden, ~seen)


def _either(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first | second
