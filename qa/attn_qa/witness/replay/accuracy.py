"""A replayed call's error, on the rows that the verifier recomputes in float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..reading.errors import WrongForm
from ..reading.layout import read_layout
from ..reading.problem import Problem, as_rows, read_answers, with_sums_in_dtype
from ..verify.judge import judge
from ..verify.report import describe
from ..verify.sample import Depth
from .inputs import Inputs

_SEED = 0


class WrongAnswer(Exception):
    """A row is beyond the verifier's bound."""


def errors(inputs: Inputs, results: Sequence[Tensor]) -> dict[str, float]:
    """The error's norm over the answer's, for the output and in training for dq, dk and dv."""
    out, *gradients = (as_rows(x.detach()) for x in results)
    problem = _problem(inputs)
    found = _relative_errors(problem, {"out": out})
    if inputs.dout is None:
        return found
    problem = replace(problem, dout=as_rows(inputs.dout), out=out, dkv_roundings=min(problem.group, 2))
    if inputs.device.type == "cpu":
        problem = with_sums_in_dtype(problem)
    return found | _relative_errors(problem, dict(zip(("dq", "dk", "dv"), gradients, strict=True)))


def _relative_errors(problem: Problem, answers: dict[str, Tensor]) -> dict[str, float]:
    """Without an answer that is no larger than its bound, as dq is with a single key."""
    try:
        judgement = judge(problem, read_answers(problem, answers), _SEED, Depth.LATER)
    except WrongForm as fault:
        raise WrongAnswer(str(fault)) from None
    if judgement.is_wrong:
        raise WrongAnswer(describe(judgement)[0])
    norms = {name: judgement.squares[name].sqrt().tolist() for name in answers if name in judgement.squares}
    return {name: error / size for name, (error, bound, size) in norms.items() if size > bound}


def _problem(inputs: Inputs) -> Problem:
    call = inputs.call
    q, k, v = (as_rows(x.detach()) for x in (inputs.q, inputs.k, inputs.v))
    return Problem(
        q,
        k,
        v,
        read_layout("q", q, inputs.offsets_q),
        read_layout("k", k, inputs.offsets_k, inputs.used_k, pages=inputs.page_table),
        unpack=dict,
        scale=inputs.scale,
        left=call.left,
        right=call.right,
        bottom_right=not call.top_left,
        chunk=call.chunk,
        softcap=call.softcap,
        bias=None if inputs.bias is None else inputs.bias.expand(len(q), call.heads, q.shape[1], -1),
        alibi_slopes=None if inputs.slopes is None else inputs.slopes.expand(call.batch, -1),
        sinks=inputs.sinks,
    )
