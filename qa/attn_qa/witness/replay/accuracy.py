"""A replayed call's error, on the rows that the verifier recomputes in float64."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..reading.errors import WrongForm
from ..reading.layout import read_layout
from ..reading.problem import Problem, as_rows, read_answers, with_sums_in_dtype
from ..verify import sample
from ..verify.judge import Row, judge
from ..verify.report import describe
from .inputs import Inputs

_SEED, _DEPTH = 0, sample.Depth.BRIEF
_SCORES_AT_ONCE = 2**24


class WrongAnswer(Exception):
    """A row is beyond the verifier's bound."""


def errors(inputs: Inputs, results: Sequence[Tensor]) -> dict[str, float]:
    """The error's norm over the answer's, for the output and in training for dq, dk and dv."""
    out, *gradients = (as_rows(x.detach()) for x in results)
    problem = _problem(inputs)
    rows = _judged(problem, {"out": out})
    if inputs.dout is not None and rows[0].excess <= 1:
        problem = replace(problem, dout=as_rows(inputs.dout), out=out, dkv_roundings=min(problem.group, 2))
        problem = replace(problem, lse=_lse(inputs, problem))
        if inputs.device.type == "cpu":
            problem = with_sums_in_dtype(problem)
        answers = dict(zip(("dq", "dk", "dv"), gradients, strict=True))
        rows = sorted([*rows, *_judged(problem, answers)], key=lambda row: -row.excess)
    if rows[0].excess > 1:
        raise WrongAnswer(next(iter(describe(rows))))
    found = {name: _relative([row for row in rows if row.name == name]) for name in ("out", "dq", "dk", "dv")}
    return {name: error for name, error in found.items() if error is not None}


def _judged(problem: Problem, answers: dict[str, Tensor]) -> list[Row]:
    try:
        return judge(problem, read_answers(problem, answers), _SEED, _DEPTH)
    except WrongForm as fault:
        raise WrongAnswer(str(fault)) from None


def _relative(rows: list[Row]) -> float | None:
    """None where the exact answer is no larger than its bound, as dq is with a single key."""
    size = math.hypot(*(float(row.exact.norm()) for row in rows))
    if size <= math.hypot(*(row.bound for row in rows)):
        return None
    return math.hypot(*(row.error for row in rows)) / size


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


def _lse(inputs: Inputs, problem: Problem) -> Tensor:
    """Gradients are judged from the LSE, which the public functions do not all return.

    A key's gradient needs that of every query, which is too much for the reference on the host. So it is
    computed on the device, and only for the sequences and heads that will be sampled.
    """
    lse = problem.q.new_zeros((*problem.q.shape[:3], 1), dtype=torch.float64)
    for sequence, key_head in sample.pairs(problem, random.Random(_SEED), _DEPTH):
        slot, start = int(problem.keys.slots[sequence]), int(problem.keys.starts[sequence])
        k = problem.k[slot, start : start + inputs.keys[sequence], key_head].double()
        slot, start = int(problem.queries.slots[sequence]), int(problem.queries.starts[sequence])
        heads = slice(key_head * problem.group, (key_head + 1) * problem.group)
        at_once = max(1, _SCORES_AT_ONCE // (max(len(k), 1) * inputs.call.heads))
        for rows in torch.arange(inputs.queries[sequence], device=inputs.device).split(at_once):
            scores = problem.q[slot, start + rows, heads].double().transpose(0, 1) @ k.T * problem.scale
            if problem.softcap:
                scores = torch.tanh(scores / problem.softcap) * problem.softcap
            scores += inputs.position_bias(sequence, rows).expand(inputs.call.heads, -1, -1)[heads]
            if problem.bias is not None:
                scores += problem.bias[sequence, heads, rows]
            sums = scores.logsumexp(-1).T
            if problem.sinks is not None:
                sums = sums.logaddexp(problem.sinks[heads].double())
            lse[slot, start + rows, heads, 0] = sums
    return lse
