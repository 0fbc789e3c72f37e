"""The scores and softmax weights of some queries against some keys. Each is (pairs, queries, keys)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Block, Keys, Queries
from .bound import Weights, norm
from .tiles import Edge

TANH_ERROR = 2.0**-10  # twice the stated relative error of the GPU's fast tanh


class LogSum(NamedTuple):
    """Each query's LSE, in two parts: beside a bias like -1e9, one number would lose the second."""

    peak: Tensor
    rest: Tensor | None = None
    # Where float32 cannot tell such a row's scores apart: the log of its largest weight then. Otherwise inf.
    ceiling: Tensor | None = None

    @property
    def total(self) -> Tensor:
        return self.peak if self.rest is None else self.peak + self.rest

    def subtract_from(self, scores: Tensor) -> Tensor:
        """In place. The peak is never -inf, so a hidden key stays hidden."""
        scores.sub_(self.peak[..., None])
        return scores if self.rest is None else scores.sub_(self.rest.nan_to_num(math.nan, 0, 0)[..., None])


def exact_scores(
    block: Block, queries: Queries, keys: Keys, edge: Edge | None
) -> tuple[Tensor, Tensor | None]:
    """-inf where a key is hidden. In backward, also their derivative by the scaled product, if not 1."""
    problem, slope = block.problem, None
    scores = queries.q.new_empty(*queries.q.shape[:2], keys.k.shape[1])
    scores.baddbmm_(queries.q, keys.k.mT, beta=0, alpha=problem.scale)
    if problem.softcap:
        scores.div_(problem.softcap).tanh_()
        slope = None if problem.dout is None else 1 - scores.square()
        scores.mul_(problem.softcap)
    if (bias := _bias(block, queries, keys)) is not None:
        scores.add_(bias)
    is_ragged = queries.beyond is not None or keys.beyond is not None
    if edge is not None and not (is_ragged or problem.chunk or problem.mask_mod or problem.score_mod):
        queries = queries._replace(diagonal=queries.diagonal[:, edge[0]])
        keys = keys._replace(positions=keys.positions[:, edge[1]])
        if (hidden := _hidden(block, queries, keys)) is not None:
            scores[:, edge[0], edge[1]].masked_fill_(hidden, -math.inf)
        return scores, slope
    hidden = _hidden(block, queries, keys)
    if problem.score_mod:
        seen, indexes = _seen(block, queries, keys, hidden)
        if problem.dout is not None:
            slope = torch.ones_like(scores) if slope is None else slope
            slope[seen] *= problem.score_mod.derivative(scores[seen], *indexes)
        scores[seen] = problem.score_mod(scores[seen], *indexes).to(scores.dtype)
    return scores if hidden is None else scores.masked_fill_(hidden, -math.inf), slope


class Scores:
    """The exact ones, those of plain attention in the dtype, and how far a right kernel's can be off."""

    def __init__(self, block: Block, queries: Queries, keys: Keys) -> None:
        problem, precision = block.problem, block.precision
        self._precision = precision
        products = queries.q @ keys.k.mT
        exact = products * problem.scale
        plain = precision.round(precision.round(products) * problem.scale)
        # A dot product's rounding errors go by the size of its terms, even where these cancel.
        terms = outer(norm(queries.q) * (abs(problem.scale) / keys.k.shape[-1] ** 0.5), norm(keys.k))
        relative = precision.accumulator_error + 2 * operand_error(block)
        error = (terms + exact.abs() + 1) * (precision.product_error + 2 * operand_error(block))
        self.tanh = None
        if problem.softcap:
            self.tanh = torch.tanh(exact / problem.softcap)
            exact = self.tanh * problem.softcap
            plain = precision.round(precision.round(torch.tanh(plain / problem.softcap)) * problem.softcap)
            error += TANH_ERROR * exact.abs()
        if (bias := _bias(block, queries, keys)) is not None:
            exact, plain = exact + bias, precision.round(plain + bias)
            error += bias.nan_to_num(0, 0, 0).abs() * relative
        hidden = _hidden(block, queries, keys)
        self.derivative: Tensor | None = None  # of the score_mod
        if problem.score_mod:
            seen, indexes = _seen(block, queries, keys, hidden)
            if problem.dout is not None:
                self.derivative = torch.zeros_like(exact)
                self.derivative[seen] = problem.score_mod.derivative(exact[seen], *indexes)
            after, plain_after, moved = (
                problem.score_mod(x[seen], *indexes).double() for x in (exact, plain, exact + error)
            )
            exact[seen], plain[seen] = after, precision.round(plain_after)
            error[seen] = ((moved - after).abs() + (after.abs() + 1) * relative).nan_to_num(0, 0, 0)
        # Where plain attention overflows it sets no standard, and only the floor is left.
        plain = torch.where(plain.isfinite(), plain, exact)
        if hidden is not None:
            exact, plain = exact.masked_fill(hidden, -math.inf), plain.masked_fill(hidden, -math.inf)
        self.exact, self.plain, self._error = exact, plain, error

    def weights(self, lse: LogSum, plain_lse: LogSum, lse_error: Tensor) -> Weights:
        """Their error is that of the scores alone: the weights are not yet rounded."""
        logits = lse.subtract_from(self.exact.clone())
        exact = logits.exp()
        plain = plain_lse.subtract_from(self.plain.clone()).minimum(logits.clamp(min=0)).exp()
        highest = (logits + self._error + lse_error[..., None]).minimum(logits.clamp(min=0) + 1).exp()
        error = highest - exact
        if lse.ceiling is not None:  # The scores' errors would allow any weights there, but they add up to 1.
            most = lse.ceiling[..., None].exp().maximum(exact)
            plain, error = plain.minimum(most), error.minimum(most)
        plain_error = (self.exact.abs() * self._precision.roundoff).clamp(max=1) * exact
        return Weights(exact, self._precision.round(plain), error, plain_error)


def operand_error(block: Block) -> float:
    return block.precision.roundoff if block.problem.rotary else block.problem.operand_error


def outer(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return of_queries[..., None] * of_keys[:, None]


def slopes(block: Block, queries: Queries) -> Tensor:
    """Of ALiBi, for each query."""
    assert block.problem.alibi_slopes is not None
    return block.upload(block.problem.alibi_slopes)[block.sequences, queries.heads].to(block.dtype)


def _bias(block: Block, queries: Queries, keys: Keys) -> Tensor | None:
    problem, bias = block.problem, None
    if problem.bias is not None:
        bias = problem.bias[_indexes(block, queries, keys)].to(block.dtype)
        is_boolean = problem.bias.dtype == torch.bool
        bias = bias.log_() if is_boolean else bias.masked_fill_(bias <= problem.bias_hides_from, -math.inf)
    if problem.alibi_slopes is not None:
        behind = queries.diagonal[..., None] - keys.positions[:, None]
        behind = behind.abs() if problem.alibi_origin == "diagonal" else behind
        alibi = -slopes(block, queries)[..., None] * behind
        bias = alibi if bias is None else bias + alibi
    return bias


def _hidden(block: Block, queries: Queries, keys: Keys) -> Tensor | None:
    """None where the spans show that the whole block is seen."""
    problem, reasons = block.problem, []
    diagonal, positions = queries.diagonal[..., None], keys.positions[:, None]
    if problem.right is not None and keys.span[1] - queries.span[0] > problem.right:
        reasons.append(positions > diagonal + problem.right)
    if problem.left is not None and queries.span[1] - keys.span[0] > problem.left:
        reasons.append(positions < diagonal - problem.left)
    if problem.chunk:
        reasons.append(positions // problem.chunk != diagonal // problem.chunk)
    if keys.beyond is not None:
        reasons.append(keys.beyond[:, None])
    if queries.beyond is not None:
        reasons.append(queries.beyond[..., None])
    if problem.mask_mod:
        indexes = torch.broadcast_tensors(*_indexes(block, queries, keys))
        reasons.append(~problem.mask_mod(*(x.flatten() for x in indexes)).bool().view(indexes[0].shape))
    hidden = None
    for reason in reasons:
        hidden = reason if hidden is None else hidden | reason
    return hidden


def _seen(block: Block, queries: Queries, keys: Keys, hidden: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """A score_mod is not asked about a hidden key, where its tables may have no entry."""
    indexes = torch.broadcast_tensors(*_indexes(block, queries, keys))
    seen = torch.ones_like(indexes[0], dtype=torch.bool) if hidden is None else ~hidden.expand_as(indexes[0])
    return seen, [x[seen] for x in indexes]


def _indexes(block: Block, queries: Queries, keys: Keys) -> tuple[Tensor, ...]:
    """Each score's sequence, head, query and key."""
    of_queries = (block.sequences, queries.heads, queries.positions)
    return (*(x[..., None] for x in of_queries), keys.positions[:, None])
