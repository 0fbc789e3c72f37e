"""Write calls to FlashAttention's public functions."""

from __future__ import annotations

from .case import Case
from .subject import Source, call

FEATURES = "causal window softcap groups empty strides"
"""What every generation takes in every layout."""
TRAINING = "backward deterministic"


def source(case: Case, function: str, keywords: dict[str, object], open_side: int | None = -1) -> Source:
    """`keywords` are those that depend on the layout or the generation."""
    window = tuple(open_side if side is None else side for side in (case.left, case.right))
    options = {
        "softmax_scale": case.scale,
        "causal": case.right == 0 or None,
        "window_size": window if case.left is not None or case.right else None,
        "softcap": case.softcap or None,
        "dropout_p": case.dropout or None,
        "deterministic": case.deterministic or None,
        "num_splits": case.num_splits,
    }
    lines = _newest(case) if case.appended else []
    lines.append("result = " + call(function, "q, k, v", keywords | options | case.settings))
    lines.append(
        "out, lse = result[:2]" if case.lse else "out = result[0] if type(result) is tuple else result"
    )
    return Source("\n".join(lines))


def packed_lengths(case: Case) -> dict[str, object]:
    """For `flash_attn_varlen_func`, in any layout but the dense one."""
    return {
        "cu_seqlens_q": "offsets_q" if case.packs_queries else "None",
        "cu_seqlens_k": "offsets_k" if case.layout == "packed" else "None",
        "max_seqlen_q": "longest_q",
        "max_seqlen_k": "longest_k",
        "seqused_q": "used_q" if case.layout == "padded" else None,
        "seqused_k": None if case.layout == "packed" else "used_k",
        "page_table": "page_table" if case.page_size else None,
    }


def cache_lengths(case: Case, table: str) -> dict[str, object]:
    """For `flash_attn_with_kvcache`, which calls its page table `table`."""
    return {
        "k": "k_new" if case.appended else None,
        "v": "v_new" if case.appended else None,
        "cache_seqlens": _ends(case) + (f" - {case.appended}" if case.appended else ""),
        "cache_leftpad": "starts_k" if case.left_padding else None,
        "cache_batch_idx": "slots_k" if case.shuffled else None,
        table: "page_table" if case.page_size else None,
        "cu_seqlens_q": "offsets_q" if case.packs_queries else None,
        "max_seqlen_q": "longest_q" if case.packs_queries else None,
        "return_softmax_lse": case.lse or None,
    }


def _ends(case: Case) -> str:
    return "starts_k + used_k" if case.left_padding else "used_k"


def _newest(case: Case) -> list[str]:
    slots, table = "slots_k" if case.shuffled else None, "page_table" if case.page_size else None
    return [f"{x}_new = take_newest({x}, {_ends(case)}, {case.appended}, {slots}, {table})" for x in "kv"]
