"""Read calls that take FlashAttention's arguments, as its generations and their copies do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from .arguments import LEAVE_THE_ANSWER_ALONE, Arguments
from .errors import Misuse, Unverifiable
from .layout import arange, integers, on_host, read_layout, require_at_most
from .problem import Problem, Rotary, as_rows, lse_as_rows

if TYPE_CHECKING:
    from torch import Tensor

_READ = """
    q k v out lse dout dlse dq dk dv scale causal window_size_left window_size_right attention_chunk softcap
    alibi_slopes sinks dropout_p cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k
    page_table kv_batch_idx leftpad_k k_new v_new cu_seqlens_k_new rotary_cos rotary_sin seqlens_rotary
    rotary_interleaved
"""
_KNOWN = LEAVE_THE_ANSWER_ALONE.union(_READ.split())
DESCALES = ("q_descale", "k_descale", "v_descale")


def read(call: Arguments, *, takes_fp8: bool = False, negative_sides_are_bounds: bool = False) -> Problem:
    """The call's one meaning. It follows from the arguments and the release, and never from the answer."""
    call.require_known(_KNOWN, takes_fp8=takes_fp8)
    problem = _problem(call, _window(call, negative_sides_are_bounds))
    if problem.rotary is not None and _window_may_be_dropped(problem, call):
        raise Unverifiable("rotary embedding under a window that hides nothing")
    return problem


def read_as_fa3(call: Arguments) -> Problem:
    """It takes FP8 in forward, with a factor for each sequence and key head. Other input has no factors."""
    scales = [call[name] for name in DESCALES]
    problem = read(call.without(*DESCALES), takes_fp8=call["dout"] is None)
    return with_descales(problem, scales) if problem.q.element_size() == 1 else problem


def with_descales(problem: Problem, scales: Sequence[Tensor | float | None]) -> Problem:
    if problem.rotary is not None:
        raise Unverifiable("FP8 with rotary embedding")
    shape = len(problem.queries.lengths), problem.k.shape[2]
    factors = (on_host(x) if isinstance(x, torch.Tensor) else 1.0 if x is None else x for x in scales)
    q, k, v = (torch.as_tensor(x, dtype=torch.float64, device="cpu").expand(shape) for x in factors)
    return replace(problem, descales=(q, k, v))


def read_as_fa2(call: Arguments) -> Problem:
    """FA2 rounds each query head's share of dk and dv before it adds up the group."""
    problem = read(call)
    # Its causal kernel adds slope * key position. It also serves a window that is wider than the keys.
    is_causal = problem.right == 0 and (problem.left is None or problem.left >= _room_for_keys(problem, call))
    if is_causal:
        problem = replace(problem, alibi_origin="first key")
    return replace(problem, dkv_roundings=min(problem.group, 2))


def _room_for_keys(problem: Problem, call: Arguments) -> int:
    """What the library compares a window with."""
    pages = problem.keys.pages
    return int(call["max_seqlen_k"] or problem.k.shape[1] * (1 if pages is None else pages.shape[1]))


def _window_may_be_dropped(problem: Problem, call: Arguments) -> bool:
    """Its queries would then share one position. Releases differ on when that happens."""
    queries = int(problem.queries.lengths.max())
    if call["causal"] or problem.chunk or queries == 1 or (problem.left, problem.right) == (None, None):
        return False
    open_left = problem.left is None or problem.left >= _room_for_keys(problem, call) - 1
    return open_left and (problem.right is None or problem.right >= queries - 1)


def _problem(call: Arguments, window: list[int | None]) -> Problem:
    q, k, v = (as_rows(call[name]) for name in "qkv")
    backward = call["dout"] is not None
    queries = read_layout("q", q, call["cu_seqlens_q"], call["seqused_q"])
    count = len(queries.lengths)
    appended = None
    if call["k_new"] is not None:
        appended = read_layout("k_new", as_rows(call["k_new"]), call["cu_seqlens_k_new"])
    slots = call["kv_batch_idx"]
    if slots is None and call["page_table"] is None and call["cu_seqlens_k"] is None:
        slots = arange(min(count, len(k)))  # a cache may have more entries than the batch
    keys = read_layout(
        "k",
        k,
        call["cu_seqlens_k"],
        call["seqused_k"],
        slots=slots,
        pages=call["page_table"],
        left_padding=call["leftpad_k"],
        appended=None if appended is None else appended.lengths,
    )
    if len(keys.lengths) != count:
        raise Misuse(f"q has {count} sequences, but k has {len(keys.lengths)}")
    if call["cu_seqlens_q"] is not None:
        require_at_most(queries, "max_seqlen_q", call["max_seqlen_q"])
    if call["cu_seqlens_k"] is not None and backward:
        require_at_most(keys, "max_seqlen_k", call["max_seqlen_k"])
    slopes = call["alibi_slopes"]
    left, right = window
    problem = Problem(
        q,
        k,
        v,
        queries,
        keys,
        lambda result: _gradients(call, result) if backward else _outputs(result),
        scale=q.shape[-1] ** -0.5 if call["scale"] is None else float(call["scale"]),
        left=left,
        right=right,
        chunk=call["attention_chunk"] or 0,
        softcap=max(call["softcap"] or 0.0, 0.0),
        alibi_slopes=None if slopes is None else slopes.expand(count, -1),
        sinks=call["sinks"],
    )
    if backward:
        dlse = None if call["dlse"] is None else lse_as_rows(call["dlse"])
        dout, out = as_rows(call["dout"]), as_rows(call["out"])
        return replace(problem, dout=dout, out=out, lse=lse_as_rows(call["lse"]), dlse=dlse)
    if appended is None:
        return problem
    problem = replace(problem, k_new=as_rows(call["k_new"]), v_new=as_rows(call["v_new"]), appended=appended)
    if call["rotary_cos"] is None:
        return problem
    rotary = Rotary(
        call["rotary_cos"],
        call["rotary_sin"],
        bool(call["rotary_interleaved"]),
        integers(call["seqused_k"] if call["seqlens_rotary"] is None else call["seqlens_rotary"]),
        queries_advance=problem.left is not None or problem.right is not None or problem.chunk > 0,
    )
    return replace(problem, rotary=rotary)


def _outputs(result: Any) -> dict[str, Tensor]:
    # FA2 before 2.7 and FA3 of 2024 return padded copies of four tensors before the LSE.
    lse = result[5 if len(result) > 5 else 1]
    return {"out": as_rows(result[0])} | ({} if lse is None else {"lse": lse_as_rows(lse)})


def _gradients(call: Arguments, result: Any) -> dict[str, Tensor]:
    gradients = {
        name: as_rows(result[index] if call[name] is None else call[name])
        for index, name in enumerate(("dq", "dk", "dv"))
    }
    if call["sinks"] is not None:
        gradients["dsinks"] = result[3]
    return gradients


def _window(call: Arguments, negative_sides_are_bounds: bool) -> list[int | None]:
    """-1 is an open side in every generation, so a release that takes it for a bound is wrong."""
    sides = call["window_size_left"], 0 if call["causal"] else call["window_size_right"]
    one_is_negative = sum(side is not None and side < 0 for side in sides) == 1
    shifted = one_is_negative and -1 not in sides and negative_sides_are_bounds
    return [None if side is None or (side < 0 and not shifted) else int(side) for side in sides]
