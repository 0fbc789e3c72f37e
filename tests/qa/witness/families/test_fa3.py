"""FP8, and the copies in vLLM 0.21 and SGLang's kernels 0.4.10. operators.json has their real parameters."""

import json
from pathlib import Path

import pytest
import torch

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, random

PARAMETERS = json.loads((Path(__file__).parent / "operators.json").read_text())
NEUTRAL = {"window_size_left": -1, "window_size_right": -1, "cp_world_size": 1, "softmax_scale": 0.25}
Q, K, V = random((30, 4, 16), (6, 16, 2, 16), (6, 16, 2, 16))
CACHE = {
    "cu_seqlens_q": int32(0, 21, 30),
    "seqused_k": int32(40, 17),
    "page_table": int32(5, 1, 3, 0, 4, 2).view(2, 3),
}
LIBRARY = torch.library.Library("copies_under_test", "DEF")
for name, parameters in PARAMETERS.items():
    listed = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    LIBRARY.define(f"{name.replace('::', '_')}({listed}) -> Tensor[]")


def verdict(entry, result, **given):
    operator = getattr(torch.ops.copies_under_test, entry.replace("::", "_")).default
    watched = Watched("fa2" if "fa2" in entry else "fa3", entry, operator)
    watched.function = lambda *_: result
    zeros = {"int": 0, "float": 0.0, "bool": False}
    watched(*((NEUTRAL | given).get(name, zeros.get(kind)) for name, kind in PARAMETERS[entry].items()))
    return watched.verdict


@pytest.mark.parametrize(("entry", "name"), [("_vllm_fa3_C::fwd", "s_aux"), ("sgl_kernel::fwd", "sinks")])
def test_a_copy_with_sinks_and_scales_that_only_fp8_heeds(entry, name):
    sinks = torch.tensor([3.0, 4.0, 2.0, 5.0]).bfloat16()
    result = flash_like.fa4_forward(Q, K, V, **CACHE, softmax_scale=0.25, causal=True, learnable_sink=sinks)[
        :2
    ]
    call = {"q": Q, "k": K, "v": V, **CACHE, "is_causal": True, "k_descale": torch.full((2, 2), 3.0)}
    assert verdict(entry, result, **call, **{name: sinks}) == ("verified", "")
    assert verdict(entry, result, **call).status == "wrong"


def test_vllms_fa2_is_given_offsets_that_mean_nothing():
    result = flash_like.fa4_forward(Q, K, V, **CACHE, softmax_scale=0.25)[:2]
    call = CACHE | {
        "block_table": CACHE["page_table"],
        "cu_seqlens_k": int32(-7, 2**30, 3),
        "max_seqlen_q": 21,
    }
    assert verdict("_vllm_fa2_C::varlen_fwd", result, q=Q, k=K, v=V, **call) == ("verified", "")


@pytest.mark.parametrize("rank", [0, 1])
def test_keys_that_vllm_deals_to_ranks_in_turn(rank):
    q, k, v = random((1, 9, 1, 16), (1, 31, 1, 16), (1, 31, 1, 16))
    scores = flash_like.scores(q[0], k[0], 0.25, None, 0)[0][..., 1::2]
    result = (scores.softmax(-1) @ v[0, 1::2, 0].float()).bfloat16()[:, :, None], scores.logsumexp(-1)[None]
    call = {"q": q, "k": k[:, 1::2], "v": v[:, 1::2], "is_causal": True, "cp_tot_seqused_k": int32(31)}
    found = verdict("_vllm_fa3_C::fwd", result, **call, cp_world_size=2, cp_rank=rank)
    assert found.status == ("wrong", "verified")[rank]


def fp8_forward(q, k, v, descales, keys=slice(None)):
    """As FA3 does it: the weights are scaled by 2**8 and rounded to FP8, and their sum is not."""
    of_q, of_k, of_v = (x[..., None, None] for x in descales)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k[:, keys].float()) * of_q * of_k / 4
    weights = (scores - scores.amax(-1, True)).exp() * 256
    out = weights.to(q.dtype).float() @ v[:, keys].float().transpose(1, 2) * of_v / weights.sum(-1, True)
    return out.transpose(1, 2).bfloat16(), scores.logsumexp(-1)


@pytest.mark.parametrize(("length", "spread"), [(1, 1), (3, 1), (300, 0.01), (300, 1), (300, 8), (5000, 3)])
def test_fp8_is_right_within_its_bound_and_wrong_with_another_scale(length, spread):
    q, k, v = random((2, 30, 2, 16), (2, length, 2, 16), (2, length, 2, 16), dtype=torch.float8_e4m3fn)
    descales = [torch.tensor([[0.5, 1.0], [1.5, 0.7]]) * factor for factor in (spread, 1, 2)]
    call = {"q": q, "k": k, "v": v, **{f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}}
    out, lse = fp8_forward(q, k, v, descales)
    assert verdict("_vllm_fa3_C::fwd", (out, lse), **call) == ("verified", "")
    assert verdict("_vllm_fa3_C::fwd", (out * 1.25, lse), **call).status == "wrong"
    if length > 3:
        assert (
            verdict("_vllm_fa3_C::fwd", fp8_forward(q, k, v, descales, slice(length * 3 // 4)), **call).status
            == "wrong"
        )
