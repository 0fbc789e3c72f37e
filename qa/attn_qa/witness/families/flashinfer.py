"""FlashInfer's prefill and decoding: the wrappers, which keep what `plan` told them, and single requests."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from ..reading import alibi
from ..reading.arguments import IDENTITY, LEAVE_THE_ANSWER_ALONE, PLAN, Arguments, by_name
from ..reading.errors import BadOffsets, Misuse, Unverifiable
from ..reading.flash_attention import DESCALES, with_descales
from ..reading.layout import Layout, arange, integers, on_host, read_layout
from ..reading.problem import Problem, as_rows
from ..reading.scalar_function import ScalarFunction
from .family import Family, Library, entries

if TYPE_CHECKING:
    from torch import Tensor

# A wrapper keeps each under this name, which `forward` and `fast_decode_plan` write too.
_PLANNED = {
    "causal": "_causal",
    "window_size_left": "_window_left",
    "softcap": "_logits_soft_cap",
    "scale": "_sm_scale",
    "positions": "_pos_encoding_mode",
    "kv_layout": "_kv_layout",
    "backend": "_backend",
    "use_fp16_qk_reduction": "_use_fp16_qk_reduction",
    "cu_seqlens_k": "_kv_indptr_buf",
    "page_offsets": "_paged_kv_indptr_buf",
    "page_table": "_paged_kv_indices_buf",
    "last_page_lengths": "_paged_kv_last_page_len_buf",
    "packed_mask": "_custom_mask_buf",
    "mask_offsets": "_mask_indptr_buf",
    "prefix_len_ptr": "_prefix_len_ptr",
    "jit_args": "_jit_module",
}
_SPELLINGS = {
    "window_left": "window_size_left",
    "logits_soft_cap": "softcap",
    "sm_scale": "scale",
    "pos_encoding_mode": "positions",
    "custom_mask": "bias",
    "packed_custom_mask": "packed_mask",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
}
_WITHOUT_EFFECT = "self lse enable_pdl use_tensor_cores rope_scale rope_theta o_dtype q_len_per_req"
_READ = """
    q k v out scale causal window_size_left softcap usual_alibi cu_seqlens_q cu_seqlens_k page_offsets
    page_table last_page_lengths bias packed_mask mask_offsets
"""
_KNOWN = LEAVE_THE_ANSWER_ALONE.union(_READ.split(), DESCALES)
_BACKENDS = ("auto", "fa2", "fa3")
_WRAPPERS = """
    flashinfer.prefill:BatchPrefillWithPagedKVCacheWrapper.
    flashinfer.prefill:BatchPrefillWithRaggedKVCacheWrapper.
    flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.
"""


def _gather(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = by_name(function, args, kwargs)
    call = _planned(name, args[0]) if name.endswith("Wrapper") else {}
    for key, value in given.items():
        if value is not None and key not in _WITHOUT_EFFECT.split():
            call[_SPELLINGS.get(key, str(key))] = value
    if (backend := call.pop("backend", "auto")) not in _BACKENDS:
        raise Unverifiable(f"FlashInfer's {backend} backend")
    positions = call.pop("positions", "NONE")
    if positions not in ("NONE", "ALIBI") or (positions == "ALIBI" and call.get("softcap")):
        raise Unverifiable("rotary embedding, or capped ALiBi, inside the kernel")
    cache = call.pop("paged_kv_cache", None)
    if cache is not None:
        call["k"], call["v"] = cache if isinstance(cache, tuple) else (cache, cache)
    if call["k"].element_size() == 1:
        call["fp8_cache"] = True
    form = call.pop("kv_layout", "NHD"), isinstance(cache, torch.Tensor)
    call = {key: value for key, value in call.items() if value is not False}
    return call | {"usual_alibi": positions == "ALIBI", PLAN: form, IDENTITY: f"{backend} {form}"}


def _planned(name: str, wrapper: Any) -> dict[str, Any]:
    if not hasattr(wrapper, "_sm_scale"):
        raise Unverifiable("a wrapper whose plan cannot be found")
    call = {
        key: value for key, kept in _PLANNED.items() if (value := getattr(wrapper, kept, None)) is not None
    }
    return call | ({"cu_seqlens_q": wrapper._qo_indptr_buf} if "Prefill" in name else {})


def _read(name: str, call: Arguments) -> Problem:
    if call["q"].element_size() == 1:
        raise Unverifiable("FP8")
    call.without("fp8_cache").require_known(_KNOWN, takes_fp8=True)
    is_decoding = "decode" in name.lower()

    def rows(x: Tensor) -> Tensor:
        """Of q, the output or the LSE. Decoding has no axis for a sequence's one query."""
        x = x.unsqueeze(-3) if is_decoding else x
        return as_rows(x)

    def unpack(result: Any) -> dict[str, Tensor]:
        if isinstance(result, torch.Tensor):
            return {"out": rows(result)}
        return {"out": rows(result[0]), "lse": rows(result[1][..., None]).double() * math.log(2)}

    q, (k, v) = rows(call["q"]), _keys_and_values(call)
    queries, keys = read_layout("q", q, call["cu_seqlens_q"]), _key_layout(call, k)
    if len(queries.lengths) != len(keys.lengths):
        raise Misuse(f"q has {len(queries.lengths)} sequences, but k has {len(keys.lengths)}")
    left, is_masked = call["window_size_left"], call["bias"] is not None or call["packed_mask"] is not None
    problem = Problem(
        q,
        k,
        v,
        queries,
        keys,
        unpack,
        scale=q.shape[-1] ** -0.5 if call["scale"] is None else call["scale"],
        left=None if left is None or left < 0 else left,
        right=0 if call["causal"] and not is_masked else None,
        softcap=call["softcap"] or 0.0,
        alibi_slopes=alibi.usual_slopes(len(queries.lengths), q.shape[2]) if call["usual_alibi"] else None,
        alibi_origin="query",
        empty_lse_is_infinite=False,
    )
    if call["packed_mask"] is not None:
        problem = replace(problem, mask_mod=_packed_mask(call, keys))
    elif is_masked:
        problem = replace(
            problem, bias=call["bias"].bool().view(q.shape[1], -1).expand(1, q.shape[2], -1, -1)
        )
    return with_descales(problem, [call[scale] for scale in DESCALES])


def _keys_and_values(call: Arguments) -> tuple[Tensor, Tensor]:
    kv_layout, is_one_tensor = call[PLAN]
    k, v = call["k"].unbind(1) if is_one_tensor else (call["k"], call["v"])
    if call["page_table"] is not None and k.dim() == 3:  # Pages of one token have no axis for it.
        return k[:, None], v[:, None]
    if kv_layout == "HND":
        k, v = k.transpose(-2, -3), v.transpose(-2, -3)
    return as_rows(k), as_rows(v)


def _key_layout(call: Arguments, k: Tensor) -> Layout:
    if call["page_table"] is None:
        return read_layout("k", k, call["cu_seqlens_k"])
    offsets, pages = integers(call["page_offsets"]), integers(call["page_table"])
    counts = offsets.diff()
    if offsets.min() < 0 or offsets.max() > len(pages):
        raise BadOffsets(f"the pages' offsets reach {int(offsets.max())}, but {len(pages)} pages are listed")
    lengths = ((counts - 1) * k.shape[1] + integers(call["last_page_lengths"])) * (counts > 0)
    places = offsets[:-1, None] + arange(int(counts.max()))
    return read_layout("k", k, used=lengths, pages=pages[places.clamp(max=len(pages) - 1)])


def _packed_mask(call: Arguments, keys: Layout) -> ScalarFunction:
    """A bit for each query and key, the lowest first. Each sequence starts on a byte of its own."""
    bits, starts = (
        on_host(call["packed_mask"]),
        integers([0] if call["mask_offsets"] is None else call["mask_offsets"]),
    )

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        place = query * keys.lengths[sequence] + key
        is_seen: Tensor = bits[starts[sequence] + place // 8] // 2 ** (place % 8) % 2 == 1
        return is_seen

    return ScalarFunction(sees, "cpu")


FAMILY = Family(
    libraries=[
        Library(
            "FlashInfer",
            "flashinfer",
            forward=(
                *entries(_WRAPPERS, "run run_return_lse"),
                *entries("flashinfer.prefill:single_prefill_with_kv_", "cache cache_return_lse"),
                "flashinfer.decode:single_decode_with_kv_cache",
            ),
            distributions=("flashinfer-python",),
            verified="Its `fa2` and `fa3` backends: paged, ragged and single requests, masks, windows, "
            "softcap, ALiBi, and an FP8 cache. Not rotary embedding, sinks or FP8 queries.",
            tried="0.6.13, in float16 with heads of 128",
        ),
    ],
    gather=_gather,
    read=_read,
    words={
        **dict.fromkeys(("page_offsets", "last_page_lengths"), "pages"),
        **dict.fromkeys(("packed_mask", "mask_offsets"), "mask"),
        "usual_alibi": "ALiBi",
        "fp8_cache": "FP8 cache",
    },
)
