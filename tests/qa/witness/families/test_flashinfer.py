"""Stand-ins that keep a plan where FlashInfer 0.6's wrappers do."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, random

LENGTHS, PAGES = (37, 5, 16), int32(7, 2, 9, 0, 4)
(CACHE,) = random((10, 2, 16, 2, 16))
PAGED = {
    "_paged_kv_indptr_buf": int32(0, 3, 4, 5),
    "_paged_kv_indices_buf": PAGES,
    "_paged_kv_last_page_len_buf": int32(5, 5, 16),
}
SEQUENCES = [
    tuple(CACHE[pages, side].flatten(0, 1)[:length] for side in (0, 1))
    for pages, length in zip(PAGES.split([3, 1, 1]), LENGTHS, strict=True)
]


def attend(queries, left=None, right=None, softcap=0.0):
    results = [
        flash_like.forward(q, *kv, None, left, right, softcap)
        for q, kv in zip(queries, SEQUENCES, strict=True)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([lse.T for _, lse in results]) / math.log(2)


def run(wrapper, plan, result, *args, **kwargs):
    def paged(self, q, paged_kv_cache, *args, **kwargs):
        return result

    def ragged(self, q, k, v, *args, **kwargs):
        return result

    function = ragged if "Ragged" in wrapper else paged
    watched = Watched("flashinfer", f"flashinfer:Batch{wrapper}KVCacheWrapper.run", function)
    watched(
        SimpleNamespace(**{"_sm_scale": None, "_kv_layout": "NHD", "_backend": "fa2"} | plan), *args, **kwargs
    )
    return watched.verdict


@pytest.mark.parametrize("form", ["one tensor", "a pair", "heads first"])
def test_paged_decoding(form):
    (q,) = random((3, 4, 16), seed=1)
    cache = {"one tensor": CACHE, "a pair": CACHE.unbind(1), "heads first": CACHE.transpose(2, 3)}[form]
    plan = PAGED | {"_kv_layout": "HND" if form == "heads first" else "NHD", "_logits_soft_cap": 2.0}
    result = attend(q[:, None], left=20, softcap=2.0)
    assert run("DecodeWithPaged", plan | {"_window_left": 20}, result, q, cache, return_lse=True) == (
        "verified",
        "",
    )
    assert run("DecodeWithPaged", plan | {"_window_left": 19}, result, q, cache).status == "wrong"


def test_the_lse_of_paged_prefill_is_in_base_two():
    (q,) = random((14, 4, 16), seed=1)
    plan = PAGED | {"_qo_indptr_buf": int32(0, 9, 10, 14), "_causal": True}
    out, lse = attend(q.split([9, 1, 4]), right=0)
    assert run("PrefillWithPaged", plan, (out, lse), q, CACHE) == ("verified", "")
    assert run("PrefillWithPaged", plan, (out, lse * math.log(2)), q, CACHE).detail.startswith("lse:")


def test_a_packed_mask_takes_the_place_of_the_causal_one():
    (q,) = random((14, 4, 16), seed=1)
    k, v = (torch.cat(each) for each in zip(*SEQUENCES, strict=True))
    masks = [
        torch.ones(rows, keys).tril(keys - rows + 2).bool()
        for rows, keys in zip((9, 1, 4), LENGTHS, strict=True)
    ]
    packed = [torch.from_numpy(np.packbits(mask.flatten().numpy(), bitorder="little")) for mask in masks]
    plan = {"_qo_indptr_buf": int32(0, 9, 10, 14), "_kv_indptr_buf": int32(0, 37, 42, 58), "_causal": True}
    masked = plan | {"_custom_mask_buf": torch.cat(packed), "_mask_indptr_buf": int32(0, 42, 43, 51)}
    out, _ = attend(q.split([9, 1, 4]), right=2)
    assert run("PrefillWithRagged", masked, out, q, k, v) == ("verified", "")
    assert run("PrefillWithRagged", plan, out, q, k, v).status == "wrong"


def test_single_decoding_with_alibi_and_a_scaled_fp8_cache():
    q, k, v = random((4, 16), (60, 4, 16), (60, 4, 16))
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])
    out, lse = flash_like.forward(
        q[None],
        k.bfloat16() / 2,
        v.bfloat16() * 4,
        None,
        None,
        None,
        slopes=slopes,
        slope_from_first_key=True,
    )
    watched = Watched(
        "flashinfer", "f:single_decode_with_kv_cache", lambda q, k, v, **_: (out[0], lse[:, 0] / math.log(2))
    )
    watched(q, k, v, pos_encoding_mode="ALIBI", k_scale=0.5, v_scale=4.0)
    watched(q, k, v, pos_encoding_mode="ALIBI", k_scale=0.5, v_scale=4.5)
    assert watched.statuses == ["verified", "wrong"]


@pytest.mark.parametrize(
    ("plan", "keywords", "reason"),
    [
        ({"_backend": "trtllm-gen"}, {}, "FlashInfer's trtllm-gen backend"),
        ({"_pos_encoding_mode": "ROPE_LLAMA"}, {}, "rotary embedding, or capped ALiBi, inside the kernel"),
        ({"_jit_module": object()}, {}, "the argument jit_args"),
        ({}, {"sinks": torch.ones(4)}, "the argument sinks"),
    ],
)
def test_what_is_not_understood_is_named(plan, keywords, reason):
    (q,) = random((3, 4, 16))
    assert run("DecodeWithPaged", PAGED | plan, q, q, CACHE, **keywords) == ("unverified", reason)
