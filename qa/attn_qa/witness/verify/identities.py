"""Three identities that hold among backward's tensors, whatever the mask, score function or dropout.

For each sequence and key head, with its group's heads summed, and dS for the scaled scores' gradient:

    values  Vᵀ dV = Oᵀ dO      since O = P V and dV = Pᵀ dO
    scores  Qᵀ dQ = dKᵀ K      since dQ = dS K and dK = dSᵀ Q
    shift   Σ dK = 0           since each row of dS sums to zero

Every row is in them, and they need no score. A residual beyond the usual rounding is only a suspicion, which
suspicions.py looks into.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading.layout import Layout, arange
from ..reading.problem import Problem
from .blocks import Block
from .bound import INDEPENDENT_MARGIN, Precision, norm
from .sample import Batch, in_whole_sequences, similar_sequences

IDENTITIES = ("values", "scores", "shift")
_ROWS_IN_A_PRODUCT = 256  # A long sum is cut into many products, or it would keep one multiprocessor busy.
_MOST_ROWS = 2**13


class Residuals(NamedTuple):
    """Each is (identities, sequences, key heads), on the host."""

    norms: Tensor
    usual: Tensor  # what rounding gives if the rows' errors are independent, or all in one proportion


def applicable(problem: Problem, answers: dict[str, Tensor], *, is_whole: bool) -> list[str]:
    """`is_whole`: the call was given the output of attention over just these keys, and not that of a ring."""
    has_dlse = problem.dlse is not None and bool(problem.dlse.any())
    is_plain = not (problem.softcap or problem.score_mod or problem.unread or has_dlse)
    holds = {
        "values": is_whole and "dv" in answers,
        "scores": "dq" in answers and "dk" in answers,
        "shift": is_whole and is_plain and problem.sinks is None and "dk" in answers,
    }
    return [name for name in IDENTITIES if holds[name]]


def residuals(problem: Problem, answers: dict[str, Tensor], memory: int) -> Residuals:
    # 16-bit numbers are exact in float32, and in TF32 too.
    dtype = torch.float32 if problem.q.element_size() <= 2 else torch.float64
    key_heads, width = problem.k.shape[2], problem.k.shape[3] + problem.v.shape[3]
    # Four tensors' rows, one of them as it was gathered, and their share of the products.
    for_a_row = 2.5 * width + max(problem.k.shape[3], problem.v.shape[3]) ** 2 / _ROWS_IN_A_PRODUCT + 16
    rows_at_once = max(1, int(memory / dtype.itemsize / for_a_row))
    parts = []
    for sequences in similar_sequences(problem):
        longest = max(
            int(problem.queries.lengths[sequences].max()) * problem.group,
            int(problem.keys.lengths[sequences].max()),
        )
        pairs_at_once = in_whole_sequences(rows_at_once // (min(longest, _MOST_ROWS) + width), problem)
        for pairs in torch.cartesian_prod(sequences, arange(key_heads)).split(pairs_at_once):
            none = pairs[:, :0]
            block = Block(problem, Batch(pairs[:, 0], pairs[:, 1], none, none, none.bool()), dtype, 1)
            parts.append((pairs, _of_pairs(block, answers, max(1, rows_at_once // len(pairs) - width))))
    found = torch.zeros(2, 3, len(problem.queries.lengths), key_heads, dtype=torch.float64, device="cpu")
    for pairs, values in parts:
        found[:, :, pairs[:, 0], pairs[:, 1]] = values.cpu().double()
    return Residuals(found[0], found[1])


def _of_pairs(block: Block, answers: dict[str, Tensor], rows_at_once: int) -> Tensor:
    """(2, identities, pairs). A gradient that was not asked for stands in as its own input."""
    problem, pairs = block.problem, len(block.batch.sequences)
    assert problem.out is not None
    assert problem.dout is not None
    dim, value_dim = problem.k.shape[3], problem.v.shape[3]

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=block.dtype, device=block.device)

    # A row that underflows is off by as much as one of this norm.
    roundings, relative = max(problem.dq_roundings, problem.dkv_roundings), _relative_error(problem)
    least = block.precision.underflow * roundings * max(dim, value_dim) ** 0.5 / relative
    # Each is first of the queries' side, and then of the keys'.
    of_values, of_scores = zeros(2, pairs, value_dim, value_dim).unbind(), zeros(2, pairs, dim, dim).unbind()
    of_shift, squares = zeros(2, pairs, dim).unbind(), zeros(3, pairs)

    def add_squares(*terms: Tensor) -> None:
        stacked = torch.stack(terms)
        squares.add_(stacked.mul_(stacked).sum(-1))

    on_queries = (problem.q, answers.get("dq", problem.q), problem.out, problem.dout)
    for q, dq, out, dout in _rows(block, problem.queries, problem.group, on_queries, rows_at_once):
        of_values[0].add_(_product(out, dout))
        of_scores[0].add_(_product(q, dq))
        size, product = norm(q), norm(out) * norm(dout)
        delta = out.mul_(dout).sum(-1) * problem.scale
        of_shift[0].add_(_product(delta.unsqueeze(2), q).squeeze(1))
        # dout·out is taken from the rounded output, and its error goes into every key of the row alike.
        of_delta = size * (product * (problem.scale / value_dim**0.5)).hypot(delta)
        add_squares(product, size * (norm(dq) + least), of_delta)
    on_keys = (problem.k, answers.get("dk", problem.k), problem.v, answers.get("dv", problem.v))
    for k, dk, v, dv in _rows(block, problem.keys, 1, on_keys, rows_at_once):
        of_values[1].add_(_product(v, dv))
        of_scores[1].add_(_product(dk, k))
        of_shift[1].add_(dk.sum(1))
        size = norm(dk) + least
        add_squares(norm(v) * (norm(dv) + least), size * norm(k), size)
    values, scores = (of_values[0] - of_values[1]).flatten(1), (of_scores[0] - of_scores[1]).flatten(1)
    norms = torch.stack((norm(values), norm(scores), norm(of_shift[1])))
    values, scores = of_values[0].flatten(1), of_scores[0].flatten(1)
    aligned = torch.stack((norm(values), norm(scores), 2 * norm(of_shift[0])))
    usual = aligned.hypot(INDEPENDENT_MARGIN * squares.sqrt()) * relative
    return torch.stack((norms, usual))


def _relative_error(problem: Problem) -> float:
    precision = Precision(problem.q.dtype)
    roundings = max(problem.dq_roundings, problem.dkv_roundings)
    relative = precision.roundoff + precision.product_error + 2 * problem.operand_error
    return float(relative * ((1 + roundings / 8) ** 0.5 if roundings > 1 else 1.0))


def _rows(
    block: Block, layout: Layout, heads: int, tensors: tuple[Tensor, ...], at_once: int
) -> Iterator[list[Tensor]]:
    """Every row of the block's pairs on one side, with zeros past the end of a sequence."""
    lengths = layout.lengths[block.batch.sequences]
    shortest, end, at_once = int(lengths.min()), int(lengths.max()), max(1, at_once // heads)
    unit = _ROWS_IN_A_PRODUCT // math.gcd(_ROWS_IN_A_PRODUCT, heads)  # positions that fill whole products
    if min(end, at_once) > unit:
        end, at_once = end + -end % unit, at_once - at_once % unit
    for start in range(0, end, at_once):
        run = range(start, min(start + at_once, end))
        sliced = [block.take_run(layout, x, run, heads) for x in tensors] if run.stop <= shortest else []
        taken = [x for x in sliced if x is not None]
        if not taken:
            positions, last = block.positions_of_a_run(run, heads), block.upload(lengths[:, None] - 1)
            index = (*block.locate(layout, positions.minimum(last)), block.heads_of_a_run(heads, len(run)))
            taken = [x[index].to(block.dtype) for x in tensors]
            if run.stop > shortest:
                beyond = (positions > last)[..., None]
                for x in taken:
                    x.masked_fill_(beyond, 0)
        yield taken
        for x in taken:  # The caller's names would hold them while the next are made.
            x.untyped_storage().resize_(0)


def _product(first: Tensor, second: Tensor) -> Tensor:
    """firstᵀ second, for each pair."""
    pairs, rows = first.shape[:2]
    if rows % _ROWS_IN_A_PRODUCT:
        return first.mT.bmm(second)
    first, second = (x.reshape(-1, _ROWS_IN_A_PRODUCT, x.shape[2]) for x in (first, second))
    return first.mT.bmm(second).view(pairs, -1, first.shape[2], second.shape[2]).sum(1)
