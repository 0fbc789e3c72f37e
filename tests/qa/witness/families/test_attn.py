"""attn's public call, read as a whole. Its own suites verify the decoding kernel."""

import pytest
import torch

import attn
from qa.witness.verify.watching import Watched, int32, random

Q, K, V = random((2, 20, 4, 16), (2, 24, 2, 16), (2, 24, 2, 16))
PACKED = [x.flatten(0, 1) for x in (Q, K, V)]
MASK = torch.arange(24) % 3 > 0
STARTS = {"seqlens_q": [9, 20], "starts_q": [3, 20], "seqlens_kv": [11, 22], "starts_kv": [0, 25]}
CALLS = {
    "heads first": ([x.transpose(1, 2) for x in (Q, K, V)], {"qkv_format": "bhsd", "window_size": (5, -1)}),
    "padded": ([Q, K, V], {"seqlens_q": [20, 3], "seqlens_kv": int32(9, 24), "causal": True, "softcap": 1.0}),
    "packed": (PACKED, {"qkv_format": "thd", "cu_seqlens_q": [0, 7, 40], "seqlens_kv": [18, 30]}),
    "with gaps": (
        PACKED,
        {"qkv_format": "thd", "packing": attn.Packing(**STARTS), "lse_layout": "token_major"},
    ),
    "paged": (
        [Q, K.view(6, 8, 2, 16), V.view(6, 8, 2, 16)],
        {"block_table": int32(5, 1, 0, 2).view(2, 2), "seqlens_kv": [9, 16]},
    ),
    "boolean mask": ([Q, K, V], {"attn_mask": MASK, "alibi_slopes": torch.tensor([0.5, 0.2, 0.1, 0.0])}),
    "additive mask": (
        [Q, K, V],
        {"attn_mask": ~MASK * torch.finfo(torch.float32).min, "sinks": torch.ones(4)},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_form_of_the_call(name):
    inputs, options = CALLS[name]
    watched = Watched("attn", "attn.api:attention", attn.attention)
    watched(*inputs, **options, return_lse=True)
    watched.spoil = lambda result: result[0].mul_(1.1)
    watched(*inputs, **options, return_lse=True)
    assert watched.statuses == ["verified", "wrong"], watched.verdicts


def test_a_row_under_a_huge_bias_may_have_that_for_its_lse():
    watched = Watched("attn", "attn.api:attention", attn.attention)
    watched(Q, K, V, attn_mask=torch.full((24,), -1e31), return_lse=True)
    assert watched.verdict == ("verified", "")


def test_the_lse_of_float64_input_is_float32():
    watched = Watched("attn", "attn.api:attention", attn.attention)
    watched(Q.double(), K.double(), V.double(), return_lse=True)
    assert watched.verdict == ("verified", "")


def test_under_autocast_the_call_is_that_of_the_cast_tensors():
    watched = Watched("attn", "attn.api:attention", attn.attention)
    with torch.autocast("cpu"):
        watched(*random(*[(1, 20, 2, 16)] * 3, dtype=torch.float32))
    assert watched.verdict == ("verified", "")
