"""Arguments are understood in every release, and never guessed at."""

import inspect
import json
from pathlib import Path

import pytest
import torch

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, random

RELEASES = json.loads((Path(__file__).parents[3] / "support/signatures.json").read_text())
Q, K, V, DOUT = random((1, 40, 2, 16), (1, 50, 1, 16), (1, 50, 1, 16), (1, 40, 2, 16))
OPTIONS = {"softmax_scale": 0.3, "causal": True, "window_size_left": 9}
OUT, LSE, *_ = flash_like.fa4_forward(Q, K, V, **OPTIONS)
GRADIENTS = flash_like.fa4_backward(Q, K, V, OUT, DOUT, LSE, **OPTIONS)
MASK = 0.3, True, 9, -1
OFFSETS = int32(0, 40), int32(0, 50)
PACKED = Q[0], K[0], V[0]
OLD_RESULT = [OUT, Q, K, V, OUT, LSE, None, None]
OLD_PACKED_RESULT = [
    OUT[0],
    *PACKED,
    OUT[0],
    torch.nn.functional.pad(LSE, (0, 24), value=torch.nan),
    None,
    None,
]


def verdict(convention, entry, result, *args):
    watched = Watched(convention, entry, lambda *_: result)
    watched(*args)
    return watched.verdict


@pytest.mark.parametrize(
    ("name", "result", "args"),
    [
        ("fwd", OLD_RESULT, (Q, K, V, None, 0.0, *MASK, False, None)),
        ("fwd", OLD_RESULT, (Q, K, V, None, None, 0.0, *MASK, False, None)),
        ("fwd", [OUT, LSE, None, None], (Q, K, V, None, None, 0.0, *MASK, 0.0, False, None)),
        (
            "varlen_fwd",
            OLD_PACKED_RESULT,
            (*PACKED, None, *OFFSETS, None, None, None, 64, 64, 0.0, 0.3, False, *MASK[1:], False, None),
        ),
        (
            "varlen_fwd",
            [OUT[0], LSE[0], None, None],
            (*PACKED, None, *OFFSETS, *[None] * 4, 40, 50, 0.0, 0.3, False, *MASK[1:], 0.0, False, None, 0),
        ),
        ("bwd", GRADIENTS, (DOUT, Q, K, V, OUT, LSE, None, None, None, 0.0, *MASK, None, None)),
        ("bwd", GRADIENTS, (DOUT, Q, K, V, OUT, LSE, *GRADIENTS, None, 0.0, *MASK, False, None, None)),
    ],
    ids=["2.3", "2.5", "2.7", "2.5 packed", "head packed", "2.3 backward", "2.5 backward"],
)
def test_fa2_by_the_number_of_its_arguments(name, result, args):
    assert verdict("fa2", f"flash_attn_2_cuda:{name}", result, *args) == ("verified", "")


@pytest.mark.parametrize("chunk", [(), (0,)])
def test_fa3_as_an_extension_module(chunk):
    args = Q, K, V, *[None] * 20, *MASK, *chunk, 0.0, True, None, 1, None, 0
    assert verdict("fa3", "flash_attn_3_cuda:fwd", (OUT, LSE, None, None), *args) == ("verified", "")


@pytest.mark.parametrize("release", RELEASES["flash-attn-4"])
@pytest.mark.parametrize("name", ["_flash_attn_fwd", "_flash_attn_bwd"])
def test_fa4_by_name_in_each_release(release, name):
    def kernel(*args, **kwargs):
        return (OUT, LSE) if name.endswith("fwd") else GRADIENTS

    kernel.__signature__ = inspect.Signature(
        inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        for each in RELEASES["flash-attn-4"][release][name]
    )
    watched = Watched("fa4", f"flash_attn.cute.interface:{name}", kernel)
    watched(Q, K, V, *(() if name.endswith("fwd") else (OUT, DOUT, LSE)), pack_gqa=True, **OPTIONS)
    assert watched.verdict == ("verified", "")


def test_an_operator_by_its_schema_with_defaults_left_out():
    library = torch.library.Library("_flash_attn3_0000000", "DEF")
    library.define(
        "fwd(Tensor q, Tensor k, Tensor v, float? softmax_scale=None, bool is_causal=False, "
        "int attention_chunk=16, Tensor? s_aux=None, int cp_world_size=1) -> (Tensor, Tensor)"
    )

    def kernel(q, k, v, scale=None, causal=False, chunk=16, sinks=None, cp_world_size=1, is_causal=False):
        out, lse = flash_like.forward(
            q[0], k[0], v[0], scale, None, 0 if causal else None, chunk=chunk, sinks=sinks
        )
        return out[None], lse[None]

    library.impl("fwd", kernel, "CPU")
    watched = Watched("fa3", "_flash_attn3_0000000::fwd", torch.ops._flash_attn3_0000000.fwd.default)
    watched(Q, K, V)
    watched(Q, K, V, 0.3, True, 0, torch.ones(2), 1)
    watched(Q, K, V, is_causal=True, cp_world_size=2)
    assert watched.verdicts == [
        ("verified", ""),
        ("verified", ""),
        ("unverified", "keys that ranks share, with a window or no total length"),
    ]


@pytest.mark.parametrize("keywords", [{"novelty": 1}, {"score_mod": abs}], ids=str)
def test_an_unknown_argument_leaves_every_such_call_unverified(keywords):
    watched = Watched("fa4", "flash_attn.cute.interface:_flash_attn_fwd", flash_like.fa4_forward)
    for _ in range(5):
        watched(Q, K, V, **keywords)
    watched(Q, K, V, novelty=0)
    assert watched.verdicts == [("unverified", f"the argument {next(iter(keywords))}")] * 5 + [
        ("verified", "")
    ]


def test_what_cannot_be_checked_says_why():
    fp8 = [x.to(torch.float8_e4m3fn) for x in (Q, K, V)]
    entry = "flash_attn_2_cuda:fwd"
    assert verdict("fa2", entry, None, *fp8, None, 0.0, *MASK, False, None).detail == "FP8"
    assert verdict("fa2", entry, None, Q, K, V, None).detail == "an unknown signature"
    assert verdict("fa2", entry, [Q, LSE], Q, K, V, Q, 0.0, *MASK, False, None).detail == (
        "an output that overwrites an input"
    )
    assert verdict("", "mine._C:fwd", None, Q) == ("unverified", "a kernel with unknown arguments")
