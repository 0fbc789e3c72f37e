"""A stand-in with the positional arguments of TransformerEngine 2.17, and of 2.9."""

from types import SimpleNamespace

import pytest
import torch

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, random

FORWARD, BACKWARD = (f"transformer_engine_torch:fused_attn_{name}" for name in ("fwd", "bwd"))
Q, K, V, DOUT = random((2, 40, 4, 16), (2, 50, 2, 16), (2, 50, 2, 16), (2, 40, 4, 16))
FULL = int32(0, 40, 80), int32(0, 50, 100)
SHORT = int32(0, 30, 37), int32(0, 35, 80)
LENGTHS = {"seqused_q": int32(30, 7), "seqused_k": int32(35, 45)}


def enum(name):
    return SimpleNamespace(name=f"NVTE_{name}")


def forward(result, inputs, layout, mask, sums=FULL, window=(-1, 0), starts=(None, None), sinks=None, **more):
    kinds = (
        enum(more.get("bias_type", "NO_BIAS")),
        enum(mask),
        enum("VANILLA" if sinks is None else "LEARNABLE"),
    )
    formats = enum(layout), enum(layout.replace("3", "").partition("_")[0]), enum("QKV_Format_NOT_SET")
    watched = Watched("transformer_engine", FORWARD, lambda *_: result)
    watched(
        *(
            40,
            50,
            True,
            0.25,
            more.get("dropout", 0.0),
            True,
            *formats,
            *kinds,
            window,
            "BOTTOM" in mask,
            *sums,
        ),
        *(
            *inputs,
            torch.bfloat16,
            *starts,
            *more.get("pages", (None, None)),
            None,
            None,
            more.get("bias"),
            sinks,
            None,
            16,
            False,
            False,
        ),
    )
    return watched.verdict


def answer(**options):
    out, lse, *_ = flash_like.fa4_forward(Q, K, V, softmax_scale=0.25, **options)
    return out, lse[..., None]


def test_sequence_first_input_with_a_window_and_sinks():
    sinks = torch.tensor([3.0, 4.0, 2.0, 5.0])
    out, lse = answer(causal=True, window_size_left=9, learnable_sink=sinks)
    *inputs, out = (x.transpose(0, 1) for x in (Q, K, V, out))
    call = [out, lse], inputs, "SBHD_SBHD_SBHD", "CAUSAL_BOTTOM_RIGHT_MASK"
    assert forward(*call, window=(9, 0), sinks=sinks.view(1, 4, 1, 1)) == ("verified", "")
    assert forward(*call, window=(10, 0), sinks=sinks.view(1, 4, 1, 1)).status == "wrong"
    assert forward(*call, window=(9, 0)).status == "wrong"


@pytest.mark.parametrize(
    ("mask", "status"),
    [
        ("PADDING_CAUSAL_BOTTOM_RIGHT_MASK", "verified"),
        ("PADDING_CAUSAL_MASK", "wrong"),
        ("CAUSAL_BOTTOM_RIGHT_MASK", "wrong"),
    ],
)
def test_the_mask_says_whether_lengths_count_and_where_the_diagonal_is(mask, status):
    assert forward(answer(causal=True, **LENGTHS), (Q, K, V), "BSHD_BS2HD", mask, SHORT).status == status


def test_packed_sequences_with_padding_between_them():
    out, lse = answer(**LENGTHS)
    result, inputs = (
        [out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)],
        [x.flatten(0, 1) for x in (Q, K, V)],
    )
    call = result, inputs, "THD_THD_THD", "PADDING_MASK", SHORT, (-1, -1)
    assert forward(*call, starts=FULL) == ("verified", "")
    assert forward(*call, starts=SHORT).status != "verified"


@pytest.mark.parametrize("bias_type", ["POST_SCALE_BIAS", "ALIBI"])
def test_a_bias_and_alibi_from_the_first_query_and_key(bias_type):
    ahead = torch.arange(50) - torch.arange(40)[:, None]
    bias = (torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None] * ahead)[None]
    scores = torch.einsum("bqhd,bkhd->bhqk", Q.float(), K.float().repeat_interleave(2, 2)) / 4 + bias
    scores = scores.masked_fill(ahead > 0, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), V.float().repeat_interleave(2, 2)).bfloat16()
    call = [out, scores.logsumexp(-1, True)], (Q, K, V), "BSHD_BSHD_BSHD", "CAUSAL_MASK"
    assert forward(*call, bias_type=bias_type, bias=bias) == ("verified", "")
    assert forward(*call).status == "wrong"


def test_values_must_be_in_the_pages_of_their_keys():
    call = answer(**LENGTHS), (Q, K, V), "BSHD_BSHD_BSHD", "PADDING_MASK", SHORT, (-1, -1)
    pages = int32(0, 1).view(2, 1)
    assert forward(*call, pages=(pages, pages.clone())) == ("verified", "")
    swapped = forward(*call, pages=(pages, pages.flip(0)))
    assert swapped == ("unverified", "values in other pages than their keys")


def test_dropout_is_verified_in_part_and_quantized_tensors_are_named():
    call = answer(), (Q, K, V), "BSHD_BSHD_BSHD", "NO_MASK"
    assert forward(*call, window=(-1, -1), dropout=0.1) == ("in part", "")
    quantized = type("Float8Tensor", (torch.Tensor,), {"__module__": "transformer_engine.pytorch.tensor"})
    assert forward(call[0], (Q.as_subclass(quantized), K, V), *call[2:]) == ("unverified", "FP8")


@pytest.mark.parametrize("release", ["2.9", "2.17"])
@pytest.mark.parametrize("spoiled", [None, 0, 1, 2, 4])
def test_backward_finds_the_lse_and_the_sinks_among_the_saved_tensors(release, spoiled):
    sinks = torch.tensor([3.0, 4.0, 2.0, 5.0])
    options = {"causal": True, "learnable_sink": sinks}
    out, lse = answer(**options)
    *gradients, dsinks = flash_like.fa4_backward(Q, K, V, out, DOUT, lse[..., 0], 0.25, **options)
    result = [*gradients, None, dsinks.view(1, 4, 1, 1)]
    if spoiled is not None:
        result[spoiled] = result[spoiled] * 1.2
    layout, kinds = enum("BSHD_BSHD_BSHD"), map(enum, ("NO_BIAS", "CAUSAL_BOTTOM_RIGHT_MASK", "LEARNABLE"))
    tensors, saved = (*FULL, Q, K, V, out, DOUT, torch.bfloat16), [lse, int32(0, 0), sinks.view(1, 4, 1, 1)]
    if release == "2.9":
        rest = layout, *kinds, (-1, 0), False, *tensors, None, saved, *[None] * 5
    else:
        formats = layout, enum("BSHD"), enum("BSHD"), layout, None, None
        rest = *formats, *kinds, (-1, 0), True, False, *tensors, saved, *[None] * 5, False
    watched = Watched("transformer_engine", BACKWARD, lambda *_: result)
    watched(40, 50, 0.25, 0.0, True, *rest)
    assert watched.verdict.status == ("verified" if spoiled is None else "wrong")
