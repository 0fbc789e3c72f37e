"""Read calls to FlashAttention 2, 3 and 4, and to the FA2 inside PyTorch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from .arguments import Arguments
from .layout import arange, integers, read_layout, require_at_most
from .problem import Problem, Rotary, as_rows, lse_as_rows
from .verdict import BadCount

_READ = """
    q k v out lse dout dlse dq dk dv scale causal window_size_left window_size_right attention_chunk softcap
    alibi_slopes sinks dropout_p cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k
    page_table kv_batch_idx leftpad_k k_new v_new cu_seqlens_k_new rotary_cos rotary_sin seqlens_rotary
    rotary_interleaved
"""
_LEAVE_THE_ANSWER_ALONE = """
    return_lse return_softmax return_debug_mask zero_tensors deterministic gen rng_state unused philox_seed
    philox_offset num_splits pack_gqa sm_margin scheduler_metadata disable_scheduler_metadata min_seqlen_k
    seqlen_k_per_split config _arch tile_mn mma_pv_is_rs intra_wg_overlap num_threads m_block_size
    n_block_size num_stages_Q num_stages_dO SdP_swapAB dKV_swapAB dQ_swapAB AtomLayoutMSdP AtomLayoutNdKV
    AtomLayoutMdQ V_in_regs
"""
_KNOWN = frozenset((_READ + _LEAVE_THE_ANSWER_ALONE).split())


def read(convention: str, call: Arguments) -> list[Problem]:
    """Each meaning that the library's releases give to this call. Nearly always there is one."""
    call.require_known(_KNOWN)
    problem = _problem(convention, call)
    readings = [problem]
    sides = call["window_size_left"], 0 if call["causal"] else call["window_size_right"]
    if convention == "fa4" and sides not in ((-1, -1), (problem.left, problem.right)):
        # Before b43, a single negative side is a bound.
        readings.append(replace(problem, left=_number(sides[0]), right=_number(sides[1])))
    if problem.alibi_slopes is not None and problem.right == 0:
        # FA2's causal kernel adds slope * key position.
        readings.insert(0, replace(problem, alibi_from_first_key=True))
    if problem.rotary is not None and problem.rotary.queries_advance and not call["causal"]:
        # A window that hides nothing is dropped, and the queries then share one position.
        readings.append(replace(problem, rotary=replace(problem.rotary, queries_advance=False)))
    return readings


def _problem(convention: str, call: Arguments) -> Problem:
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
        raise BadCount(f"q has {count} sequences, but k has {len(keys.lengths)}")
    if call["cu_seqlens_q"] is not None:
        require_at_most(queries, "max_seqlen_q", call["max_seqlen_q"])
    if call["cu_seqlens_k"] is not None and backward:
        require_at_most(keys, "max_seqlen_k", call["max_seqlen_k"])
    slopes = call["alibi_slopes"]
    problem = Problem(
        q,
        k,
        v,
        queries,
        keys,
        lambda result: _gradients(convention, call, result) if backward else _outputs(convention, result),
        scale=q.shape[-1] ** -0.5 if call["scale"] is None else float(call["scale"]),
        left=_side(call["window_size_left"]),
        right=0 if call["causal"] else _side(call["window_size_right"]),
        chunk=call["attention_chunk"] or 0,
        softcap=max(call["softcap"] or 0.0, 0.0),
        alibi_slopes=None if slopes is None else slopes.expand(count, -1),
        sinks=call["sinks"],
    )
    if backward:
        dlse = None if call["dlse"] is None else lse_as_rows(call["dlse"])
        dout, out = as_rows(call["dout"]), as_rows(call["out"])
        # FA2 rounds each query head's share of dk and dv before it adds up the group.
        roundings = 2 if convention in ("fa2", "aten") and problem.group > 1 else 1
        return replace(
            problem, dout=dout, out=out, lse=lse_as_rows(call["lse"]), dlse=dlse, dkv_roundings=roundings
        )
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


def _outputs(convention: str, result: Any) -> dict[str, Tensor]:
    # FA2 before 2.7 and FA3 of 2024 return padded copies of four tensors before the LSE.
    lse = result[5 if convention in ("fa2", "fa3") and len(result) > 5 else 1]
    return {"out": as_rows(result[0])} | ({} if lse is None else {"lse": lse_as_rows(lse)})


def _gradients(convention: str, call: Arguments, result: Any) -> dict[str, Tensor]:
    gradients = {
        name: as_rows(result[index] if call[name] is None else call[name])
        for index, name in enumerate(("dq", "dk", "dv"))
    }
    if convention == "fa4" and call["sinks"] is not None:
        gradients["dsinks"] = result[3]
    return gradients


def _number(side: Any) -> int | None:
    return None if side is None else int(side)


def _side(side: Any) -> int | None:
    return None if side is None or side < 0 else int(side)
