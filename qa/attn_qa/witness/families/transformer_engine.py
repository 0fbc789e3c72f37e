"""TransformerEngine's fused attention, which Megatron uses too."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..lazy import torch
from ..reading import alibi
from ..reading.arguments import IDENTITY, PLAN, Arguments, names_by_count
from ..reading.errors import Unverifiable
from ..reading.layout import Layout, Source, arange, integers, read_layout, require_at_most
from ..reading.problem import Problem, as_rows, lse_as_rows
from .family import Family, Library

if TYPE_CHECKING:
    from torch import Tensor

_MODULE = "transformer_engine_torch"
_POSITIONS = {
    "fused_attn_fwd": [
        "max_seqlen_q max_seqlen_k is_training scale dropout_p zero_fill layout o_format@32 scales_format@32 "
        "bias_type mask_type softmax_type@28 window bottom_right@30 cu_seqlens_q cu_seqlens_k q k v dtype "
        "starts_q starts_k page_table page_table_v s_quantizer o_quantizer bias sinks@28 generator "
        "elements_per_thread returns_max_logit@28 cuda_graph@30"
    ],
    "fused_attn_bwd": [
        "max_seqlen_q max_seqlen_k scale dropout_p zero_fill layout o_format do_format gradients_layout "
        "scales_format do_scales_format bias_type mask_type softmax_type window bottom_right deterministic "
        "cu_seqlens_q cu_seqlens_k q k v out dout dtype saved starts_q starts_k s_quantizer dp_quantizer "
        "gradients_quantizer cuda_graph",
        "max_seqlen_q max_seqlen_k scale dropout_p zero_fill layout bias_type mask_type softmax_type@26 "
        "window bottom_right@28 deterministic cu_seqlens_q cu_seqlens_k q k v out dout dtype gradients_dtype "
        "saved starts_q starts_k s_quantizer dp_quantizer gradients_quantizer cuda_graph@28",
    ],
}
_AS_GIVEN = "q k v out dout scale max_seqlen_q max_seqlen_k page_table deterministic"


class _Plan(NamedTuple):
    formats: dict[str, str]  # of each tensor and answer
    bottom_right: bool
    gives_lse: bool


def _gather(function: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs or not (names := names_by_count(_POSITIONS[function], len(args))):
        raise Unverifiable("an unknown signature")
    given = dict(zip(names, args, strict=True))
    # Its quantized tensors pass for 16-bit ones.
    if type(given["q"]).__module__.startswith("transformer_engine"):
        raise Unverifiable("FP8")
    call = {name: given.get(name) for name in _AS_GIVEN.split()}
    call["dropout_p"] = given["dropout_p"] if given.get("is_training", True) else 0.0
    mask, (left, right) = given["mask_type"].name, given["window"]
    call["causal"] = "CAUSAL" in mask and right <= 0
    call["window_size_left"], call["window_size_right"] = left, right
    formats = _formats(given)
    for side in "qk":
        if formats[side] == "THD":
            call[f"cu_seqlens_{side}"] = offsets = given[f"cu_seqlens_{side}"]
            call[f"starts_{side}"] = None if given[f"starts_{side}"] is offsets else given[f"starts_{side}"]
        elif "PADDING" in mask:
            call[f"seqused_{side}"] = given[f"cu_seqlens_{side}"]  # as prefix sums
    if given.get("page_table_v") is not given.get("page_table"):
        call["page_table_v"] = given["page_table_v"]
    plan = _Plan(
        formats,
        bottom_right=given.get("bottom_right", "BOTTOM_RIGHT" in mask),
        # Older releases write no LSE in inference, and the largest scores in its place if asked for those.
        gives_lse="o_format" in given
        or (given.get("is_training", False) and not given.get("returns_max_logit")),
    )
    return call | _scores(given) | {PLAN: plan, IDENTITY: repr(plan)}


def _formats(given: dict[str, Any]) -> dict[str, str]:
    q, kv = _split(given["layout"])
    dq, dkv = _split(given.get("gradients_layout", given["layout"]))
    out, dout = (_split(given.get(name, given["layout"]))[0] for name in ("o_format", "do_format"))
    return {"q": q, "k": kv, "v": kv, "out": out, "dout": dout, "dq": dq, "dk": dkv, "dv": dkv}


def _split(layout: Any) -> tuple[str, str]:
    """NVTE_SBHD_SB2HD is SBHD on both sides. A fused tensor comes as views, so its number does not matter."""
    parts = re.sub(r"NVTE_|Paged_KV_|\d", "", layout.name).split("_")
    return parts[0], parts[-1]


def _scores(given: dict[str, Any]) -> dict[str, Any]:
    """What is added to the scores, and beside them. Backward finds both after the LSE and the seed."""
    bias_type = given["bias_type"].name
    if "PRE_SCALE" in bias_type:
        raise Unverifiable("a bias before the scale")
    has_bias = "POST_SCALE" in bias_type
    has_sinks = "softmax_type" in given and "VANILLA" not in given["softmax_type"].name
    saved = given.get("saved")
    return {
        "usual_alibi": "ALIBI" in bias_type,
        "lse": saved[0] if saved else None,
        "bias": (saved[2] if saved else given["bias"]) if has_bias else None,
        "sinks": (saved[-1] if saved else given["sinks"]) if has_sinks else None,
    }


def _read(function: str, call: Arguments) -> Problem:
    call.require_no_fp8()
    call.require_one_page_table()
    plan: _Plan = call[PLAN]

    def rows(name: str, x: Tensor) -> Tensor:
        form = plan.formats[name]
        if x.dim() < len(form):  # The heads and their dimension are one axis.
            x = x.unflatten(-1, (call["q"].shape[plan.formats["q"].index("H")], -1))
        return as_rows(x) if form == "THD" else x.permute([form.index(axis) for axis in "BSHD"])

    def unpack(result: Any) -> dict[str, Tensor]:
        if call["dout"] is None:
            return {"out": rows("out", result[0])} | ({"lse": _lse(result[1])} if plan.gives_lse else {})
        gradients = {name: rows(name, result[index]) for index, name in enumerate(("dq", "dk", "dv"))}
        return gradients | ({} if call["sinks"] is None else {"dsinks": result[4].flatten()})

    q, k, v = (rows(name, call[name]) for name in "qkv")
    queries, keys = _layout(call, "q", q), _layout(call, "k", k)
    count, heads = len(queries.lengths), q.shape[2]
    left, right = call["window_size_left"], 0 if call["causal"] else call["window_size_right"]
    problem = Problem(
        q,
        k,
        v,
        queries,
        keys,
        unpack,
        scale=call["scale"],
        left=None if left < 0 else left,
        right=None if right < 0 else right,
        bottom_right=plan.bottom_right,
        bias=None if call["bias"] is None else call["bias"].expand(count, heads, q.shape[1], -1),
        alibi_slopes=alibi.usual_slopes(count, heads) if call["usual_alibi"] else None,
        alibi_origin="query",
        sinks=None if call["sinks"] is None else call["sinks"].flatten(),
        empty_lse_is_infinite=False,
        dkv_roundings=min(heads // k.shape[2], 2),
    )
    if call["dout"] is None:
        return problem
    return replace(
        problem, dout=rows("dout", call["dout"]), out=rows("out", call["out"]), lse=_lse(call["lse"])
    )


def _lse(lse: Tensor) -> Tensor:
    """From (batch, heads, rows, 1) or (tokens, heads, 1)."""
    return lse_as_rows(lse) if lse.dim() == 4 else as_rows(lse)


def _layout(call: Arguments, name: str, x: Tensor) -> Layout:
    if (offsets := call[f"cu_seqlens_{name}"]) is not None:
        starts = call[f"starts_{name}"]
        layout = read_layout(name, x, offsets if starts is None else starts, integers(offsets).diff())
        require_at_most(layout, f"max_seqlen_{name}", call[f"max_seqlen_{name}"])
        return replace(layout, source=Source(starts=offsets if starts is None else starts, sums=offsets))
    if (sums := call[f"seqused_{name}"]) is None:
        return read_layout(name, x)
    lengths: Tensor = torch.diff(integers(sums))
    pages = call["page_table"] if name == "k" else None
    layout = read_layout(name, x, used=lengths, slots=arange(len(lengths)), pages=pages)
    return replace(layout, source=Source(sums=sums, pages=pages))


FAMILY = Family(
    libraries=[
        Library(
            "TransformerEngine's fused attention",
            "te",
            forward=(f"{_MODULE}:fused_attn_fwd",),
            backward=(f"{_MODULE}:fused_attn_bwd",),
            distributions=("transformer-engine-torch", "transformer-engine"),
            loaded_by="transformer_engine.pytorch.cpp_extensions.fused_attn",
            verified="All layouts and masks, padding between sequences, pages, windows, a bias, "
            "ALiBi and sinks. Not FP8.",
            tried="2.17, without pages",
        ),
    ],
    gather=_gather,
    read=_read,
    words={"usual_alibi": "ALiBi", "page_table_v": "pages"},
)
