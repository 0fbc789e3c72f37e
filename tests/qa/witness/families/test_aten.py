"""Every attention operator of this torch is known, and its fused multi-head attention is checked."""

import itertools
import re

import pytest
import torch

from attn_qa.witness.families import FAMILIES
from attn_qa.witness.reading import fallback
from attn_qa.witness.reading.errors import Unverifiable
from attn_qa.witness.reading.problem import read_answers
from attn_qa.witness.reading.reader import Reader
from attn_qa.witness.verify.examination import Examination
from attn_qa.witness.verify.sample import Depth
from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, operator, random

LEFT_OUT = {
    "scaled_dot_product_attention": "it only chooses one of the others",
    "_fused_sdp_choice": "it computes nothing",
    "_transformer_encoder_layer_fwd": "it calls _native_multi_head_attention",
    "_transformer_encoder_layer_fwd.out": "it calls the overload that returns its result",
    "_native_multi_head_attention.out": "it calls the overload that returns its result",
    "_scaled_dot_product_fused_attention_overrideable_backward": "its forward is reported as unwatched",
    "_triton_scaled_dot_attention": "PyTorch has no kernel for it",
    "_triton_scaled_dot_attention.out": "PyTorch has no kernel for it",
    "_triton_multi_head_attention": "it calls _triton_scaled_dot_attention",
    "_triton_multi_head_attention.out": "it calls _triton_scaled_dot_attention",
}


def test_each_attention_operator_is_watched_or_knowingly_left_out():
    libraries = [library for family in FAMILIES.values() for library in family.libraries]
    known = {entry for library in libraries for entry in library.forward + library.backward}
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("aten::"))
    names = {".".join(filter(None, [each.name, each.overload_name])) for each in schemas}
    attention = {name for name in names if re.search("attention|attn|sdp|transformer", name)}
    assert {name.removeprefix("aten::") for name in attention - known} == set(LEFT_OUT)


def multi_head(dtype, mask=None, mask_type=None, spoil=None):
    x, *weights = random((2, 24, 32), (96, 32), (96,), (32, 32), (32,), dtype=dtype)
    kernel = operator("_native_multi_head_attention", spoil=spoil)
    kernel(x, x, x, 32, 4, *(each / 5 for each in weights), mask, False, True, mask_type)
    return kernel.verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_multi_head_attention(dtype):
    padding, causal = torch.arange(24) >= torch.tensor([[24], [9]]), torch.full((24, 24), -torch.inf).triu(1)
    assert multi_head(dtype) == multi_head(dtype, padding, 1) == ("verified", "")
    assert multi_head(dtype, causal.expand(2, 4, -1, -1), 2) == ("verified", "")
    assert "not the projection" in multi_head(dtype, spoil=lambda result: result[0][1, 5].add_(1)).detail


def in_parts(mask=None, mask_type=None, spoil=lambda out: None, shape=(6, 48, 64), memory=2**19):
    """What is found in so much memory, and the most that the allocator held for it, inside operators too."""
    function, width = torch.ops.aten._native_multi_head_attention.default, shape[2]
    x, *weights = random(
        shape, (3 * width, width), (3 * width,), (width, width), (width,), dtype=torch.float32
    )
    args = (x, x, x, width, 4, *(each / 8 for each in weights), mask, False, True, mask_type)
    reader, result = Reader(FAMILIES["aten"], function.name(), function), function(*args)
    spoil(result[0])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        problem = reader.read(reader.bind(args, {}))
        found = Examination(problem, 0, Depth.FIRST, None, False, memory).of(read_answers(problem, result))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return found.faults, max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    ("mask", "mask_type", "shape"),
    [
        (None, None, (12, 48, 32)),
        (None, None, (6, 16, 256)),
        (torch.arange(48) >= torch.arange(40, 46)[:, None], 1, (6, 48, 64)),
        (torch.ones(48, 48, dtype=torch.bool).triu(1).expand(6, 4, -1, -1), 2, (6, 48, 64)),
    ],
    ids=["long", "wide", "padded", "causal"],
)
def test_a_large_multi_head_call_is_checked_in_parts_within_the_memory(mask, mask_type, shape):
    faults, peak = in_parts(mask, mask_type, shape=shape)
    assert (faults, 2**17 < peak <= 2**19) == ([], True), peak


def test_a_fault_in_the_last_part_is_found_and_named_by_its_own_sequence():
    bias = torch.zeros(6, 4, 48, 48)
    bias[5, :, :, 1:9] = 1
    assert "(sequence, row, head) (5, " in in_parts(bias, 2)[0][0]
    assert "not the projection" in in_parts(spoil=lambda out: out[5, 3].fill_(torch.nan))[0][0]
    with pytest.raises(Unverifiable, match="another answer"):
        in_parts(spoil=lambda out: out[5, 3].add_(1))


def test_a_multi_head_sequence_that_cannot_be_run_again_within_the_memory_is_unverified():
    with pytest.raises(Unverifiable, match="too long"):
        in_parts(shape=(1, 200, 32))


def test_its_float_mask_is_a_bias_which_pytorch_takes_for_a_boolean():
    (bias,) = random((2, 4, 24, 24), dtype=torch.float32)
    assert "NaN or infinity from finite input" in multi_head(torch.float32, bias, 2).detail
    assert multi_head(torch.float32, bias.triu(1), 2).detail.startswith("out: error")


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_an_operator_that_writes_into_its_output_and_returns_the_lse(kernel):
    q, k, v = random(*[(50, 2, 16)] * 3)
    offsets = int32(0, 20, 50)
    out, lse, *_ = flash_like.fa4_forward(q, k, v, offsets, offsets, causal=True)

    def inplace(out, query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, is_causal):
        return lse

    watched = Watched("aten", f"aten::_{kernel}_attention_forward_no_dropout_inplace", inplace)
    for is_causal in (True, False):
        watched(out, q, k, v, offsets, offsets, 30, 30, is_causal)
    assert watched.statuses == ["verified", "wrong"]


def test_pytorch_says_why_it_fell_back_to_math(monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)
    q, k, v = random((1, 1, 4, 16), (1, 1, 4, 16), (1, 1, 4, 8))
    (reason,) = fallback.reasons((q, k, v), {})
    assert "same last dimension" in reason
    assert torch.backends.cuda.math_sdp_enabled()


def test_the_reasons_for_a_gpu_do_not_reach_the_users_call_as_warnings(monkeypatch, recwarn):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(fallback, "_KERNELS", ["flash"])  # The others ask the driver.
    found, inputs = [], tuple(random(*[(1, 1, 4, 16)] * 3))
    torch.zeros(1).apply_(lambda x: found.extend(fallback.reasons(inputs, {})) or x)
    assert ("cuda" in " ".join(found).lower(), len(recwarn)) == (True, 0)
