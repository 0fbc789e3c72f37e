"""Each generation's public functions, with the parameters of 2.8.3, 3.0.0 and 4.0.0b43, on a CPU."""

import inspect
from types import SimpleNamespace

import torch

from qa.witness.verify import flash_like

_OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_FA2 = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
_FA3 = """softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits
    pack_gqa deterministic sm_margin return_attn_probs"""
_FA4 = "softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa deterministic return_lse"
_CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
# Those that are required, and the others.
_PARAMETERS = {
    "fa2": {
        "flash_attn_func": ("q k v", _FA2),
        "flash_attn_varlen_func": (f"q k v {_OFFSETS}", f"{_FA2} block_table"),
        "flash_attn_with_kvcache": (
            "q k_cache v_cache",
            f"k v {_CACHE} block_table softmax_scale causal window_size softcap alibi_slopes num_splits",
        ),
    },
    "fa3": {
        "flash_attn_func": ("q k v", _FA3),
        "flash_attn_varlen_func": (f"q k v {_OFFSETS}", f"seqused_q seqused_k {_FA3}"),
        "flash_attn_with_kvcache": (
            "q k_cache v_cache",
            f"""k v qv {_CACHE} page_table cu_seqlens_q max_seqlen_q softmax_scale causal window_size
            attention_chunk softcap num_splits""",
        ),
    },
    "fa4": {
        "flash_attn_func": ("q k v", f"qv {_FA4}"),
        "flash_attn_varlen_func": ("q k v", f"qv {_OFFSETS} seqused_q seqused_k page_table {_FA4}"),
    },
}


def library(generation):
    functions = _PARAMETERS[generation].items()
    return SimpleNamespace(**{name: _function(generation, name, *words) for name, words in functions})


def _function(generation, name, required, optional):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(each, kind) for each in required.split()]
        + [inspect.Parameter(each, kind, default=None) for each in optional.split()]
    )

    def function(q, k, v, **keywords):
        signature.bind(q, k, v, **keywords)
        out = _attend(generation, q, k, v, keywords.get)
        return (out, None) if generation == "fa4" else out

    function.__signature__, function.__name__ = signature, name
    return function


def _attend(generation, q, k, v, given):
    left, right = window = given("window_size") or ((None, None) if generation == "fa4" else (-1, -1))
    assert (-1 if generation == "fa4" else None) not in window, "each marks an open side in its own way"
    offsets, used = given("cu_seqlens_k"), given("seqused_k", given("cache_seqlens"))
    if (table := given("page_table", given("block_table"))) is not None:
        k, v = (x[table].flatten(1, 2) for x in (k, v))
        assert offsets is None or generation == "fa2", "only FA2 takes offsets with pages"
        offsets, used = None, used if offsets is None else offsets.diff()
    q32, k32, v32 = q.float(), k.float(), v.float()
    options = given("softmax_scale"), left, 0 if given("causal") else right, given("softcap")
    options += given("alibi_slopes"), given("attention_chunk")
    spans = zip(
        flash_like.spans(q, given("cu_seqlens_q"), None), flash_like.spans(k, offsets, used), strict=True
    )
    outs = [
        flash_like.forward(q32[rows], k32[keys], v32[keys], *options, sinks=given("learnable_sink"))[0]
        for rows, keys in spans
    ]
    return torch.cat(outs).view(*q.shape[:-1], -1).to(q.dtype)
