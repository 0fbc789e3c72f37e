"""Hold a case's answers to the verifier."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..reading import matmul
from ..reading.layout import Layout, read_layout
from ..reading.problem import Problem, as_rows, lse_as_rows, read_answers, with_sums_in_dtype
from ..verify.judge import Judgement, Row, judge
from ..verify.report import describe
from ..verify.sample import Depth
from . import program
from .case import Case
from .subject import Subject

_GRADIENTS = ("dq", "dk", "dv")
_MOST_SEQUENCES = 48
_MOST_HEADS = 64
_MOST_SCORES = 2**25  # In a call beyond it, only some sequences and heads are judged.


def wrong_answer(
    case: Case, subject: Subject, t: dict[str, Any], answers: dict[str, Tensor]
) -> dict[str, Any] | None:
    """The fields of a fault, if there is one. It raises Unverifiable or WrongForm."""
    whole = _problem(case, subject, t)
    rows = {name: (lse_as_rows if name == "lse" else as_rows)(x.detach()) for name, x in answers.items()}
    read_answers(whole, rows)
    sequences = _sequences(case, whole)
    for key_heads in _key_heads(case):
        problem, own = _part(whole, rows, sequences, key_heads)
        outputs = {name: x for name, x in own.items() if name not in _GRADIENTS}
        judged = judge(problem, outputs, case.seed, Depth.FIRST)
        if case.backward and not judged.is_wrong:
            heads = slice(key_heads.start * case.group, key_heads.stop * case.group)
            problem = _for_backward(problem, own["out"], t, heads)
            if case.lse_grad and subject.adds_a_backward_for_dlse:
                problem = replace(
                    problem,
                    dlse_apart=True,
                    dq_roundings=2 * problem.dq_roundings,
                    dkv_roundings=2 * problem.dkv_roundings,
                )
            judged = judge(problem, {name: own[name] for name in _GRADIENTS}, case.seed, Depth.FIRST)
        if judged.is_wrong:
            return _fault(case, judged, sequences, key_heads.start)
    return None


def _problem(case: Case, subject: Subject, t: dict[str, Any]) -> Problem:
    q, k, v = (as_rows(t[name].detach()) for name in "qkv")
    starts = t.get("starts_k")
    keys = read_layout(
        "k",
        k,
        t.get("offsets_k"),
        t.get("used_k") if starts is None else starts + t["used_k"],
        slots=t.get("slots_k"),
        pages=t.get("page_table"),
        left_padding=starts,
    )
    hides = subject.hides_from_lowest_half and case.mask and case.mask_dtype != "bool"
    return Problem(
        q,
        k,
        v,
        read_layout("q", q, t.get("offsets_q"), t.get("used_q")),
        keys,
        unpack=dict,
        scale=program.scale(case),
        left=case.left,
        right=case.right,
        bottom_right=case.layout not in subject.top_left,
        chunk=case.chunk,
        softcap=case.softcap,
        bias=t["mask"].expand(len(q), case.heads, q.shape[1], k.shape[1]) if case.mask else None,
        bias_hides_from=torch.finfo(t["mask"].dtype).min / 2 if hides else -math.inf,
        alibi_slopes=t["slopes"].expand(case.batch, -1) if case.alibi else None,
        descales=(t["descales"].cpu().double(),) * 3 if case.is_fp8 else None,
        sinks=t.get("sinks"),
        dropout=case.dropout,
        operand_error=0.0 if case.is_fp8 else matmul.operand_error(q),
    )


def _for_backward(problem: Problem, out: Tensor, t: dict[str, Any], heads: slice) -> Problem:
    problem = replace(
        problem,
        out=out,
        dout=as_rows(t["dout"])[:, :, heads],
        dlse=lse_as_rows(t["dlse"])[:, :, heads] if "dlse" in t else None,
        dkv_roundings=min(problem.group, 2),
    )
    return problem if out.is_cuda else with_sums_in_dtype(problem)


def _sequences(case: Case, problem: Problem) -> list[int]:
    """All, or else both ends, where indexes overflow, and some by lot."""
    heads = sum(map(len, _key_heads(case))) * case.group
    count = max(2, min(_MOST_SEQUENCES, _MOST_SCORES // max(heads * max(case.queries) * max(case.keys), 1)))
    if case.batch <= count:
        return list(range(case.batch))
    attending = (problem.queries.lengths * problem.keys.lengths).nonzero()[:, 0].tolist() or [0]
    ends = {attending[0], *attending[-max(1, count // 4) :]}
    return sorted(ends.union(random.Random(case.seed).sample(range(case.batch), count - len(ends))))


def _key_heads(case: Case) -> Iterator[range]:
    is_small = case.heads <= _MOST_HEADS and case.scores // case.batch <= _MOST_SCORES
    if is_small or case.kv_heads <= 2:
        yield range(case.kv_heads)
    else:
        yield range(case.kv_heads - 1, case.kv_heads)
        yield range(1)


def _part(
    whole: Problem, answers: dict[str, Tensor], sequences: list[int], key_heads: range
) -> tuple[Problem, dict[str, Tensor]]:
    """Some sequences and heads, as a call of their own. No large tensor is copied."""
    of_k = slice(key_heads.start, key_heads.stop)
    of_q = slice(key_heads.start * whole.group, key_heads.stop * whole.group)
    is_whole = len(sequences) == len(whole.queries.lengths)
    chosen = slice(None) if is_whole else sequences

    def layout(all_: Layout) -> Layout:
        return replace(
            all_,
            slots=all_.slots[chosen],
            starts=all_.starts[chosen],
            lengths=all_.lengths[chosen],
            is_even=all_.is_even and is_whole,
        )

    def by_sequence(x: Tensor | None, heads: slice) -> Any:
        return None if x is None else x[:, heads][chosen]

    problem = replace(
        whole,
        q=whole.q[:, :, of_q],
        k=whole.k[:, :, of_k],
        v=whole.v[:, :, of_k],
        queries=layout(whole.queries),
        keys=layout(whole.keys),
        bias=by_sequence(whole.bias, of_q),
        alibi_slopes=by_sequence(whole.alibi_slopes, of_q),
        descales=whole.descales and (by_sequence(whole.descales[0], of_k),) * 3,
        sinks=None if whole.sinks is None else whole.sinks[of_q],
    )
    return problem, {name: x[:, :, of_k if name in ("dk", "dv") else of_q] for name, x in answers.items()}


def _fault(case: Case, judged: Judgement, sequences: list[int], first_key_head: int) -> dict[str, Any]:
    def in_the_whole(row: Row) -> Row:
        head = row.head + first_key_head * (1 if row.name in ("dk", "dv") else case.group)
        return row._replace(sequence=sequences[row.sequence], head=head)

    rows = [in_the_whole(row) for row in judged.rows]
    if not rows:
        return {"symptom": "biased dropout", "detail": "\n".join(describe(judged))}
    worst = rows[0]
    is_finite = math.isfinite(worst.error)
    answer = "gradients" if worst.name in _GRADIENTS else "LSE" if worst.name == "lse" else "output"
    return {
        "symptom": f"wrong {answer}" if is_finite else f"{answer} not finite",
        "detail": "\n".join(describe(replace(judged, rows=rows))),
        "excess": min(worst.excess, 1e30) if is_finite else None,
        "row": {
            "answer": worst.name,
            "sequence": worst.sequence,
            "position": worst.position,
            "head": worst.head,
            "error": worst.error if is_finite else None,
            "bound": worst.bound,
        },
    }
