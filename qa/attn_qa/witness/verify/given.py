"""What backward is given for each query. The output and LSE may be those of a larger attention."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Block, Queries
from .bound import norm
from .scores import LogSum, slopes


class Given(NamedTuple):
    dout: Tensor
    lse: LogSum
    lse_error: Tensor
    delta: Tensor  # dout·out, less the gradient of the LSE
    delta_error: Tensor


def given_to(block: Block, queries: Queries, lse: LogSum) -> Given:
    """`lse` has a row for each query of the call."""
    problem, precision = block.problem, block.precision
    assert problem.dout is not None
    assert problem.out is not None
    dout = block.of_queries("dout", problem.dout, queries)
    products = block.of_queries("out", problem.out, queries).mul_(dout)
    delta = products.sum(-1)
    if problem.dlse is not None:
        delta -= block.of_queries("dlse", problem.dlse, queries)[..., 0]
    # A kernel may just as well use the output as it was before rounding.
    of_output = 2 * precision.roundoff + precision.accumulator_error
    delta_error = norm(products).mul_(of_output).add_(delta.abs(), alpha=precision.accumulator_error)
    peak, shift = block.of_queries("lse", lse.peak, queries)[..., 0], lse_shift(block, queries)
    rest, ceiling = (None if x is None else block.of_queries("lse", x, queries)[..., 0] for x in lse[1:])
    # Either infinity marks a row that sees no key.
    ours = peak if shift is None else peak - shift
    its_lse = LogSum(ours.nan_to_num(math.nan, math.inf, math.inf), rest, ceiling)
    return Given(dout, its_lse, lse_error(block, peak, shift), delta, delta_error)


def lse_error(block: Block, lse: Tensor, shift: Tensor | None) -> Tensor:
    sizes = lse.nan_to_num(0, 0, 0).abs_()
    if shift is not None:
        sizes = sizes + 2 * shift.abs()
    return sizes.mul_(block.precision.accumulator_error)


def shifted(lse: Tensor, shift: Tensor | None) -> Tensor:
    """Ours, as the library has it: (pairs, rows, 1)."""
    return (lse if shift is None else lse + shift)[..., None]


def lse_shift(block: Block, queries: Queries) -> Tensor | None:
    """What a library's LSE has more than ours, where its ALiBi counts from another origin."""
    problem = block.problem
    if problem.alibi_slopes is None or problem.alibi_origin == "diagonal":
        return None
    origin = queries.positions if problem.alibi_origin == "query" else torch.zeros_like(queries.positions)
    return slopes(block, queries) * (queries.diagonal - origin)
