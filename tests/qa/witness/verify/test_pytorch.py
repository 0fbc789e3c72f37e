"""PyTorch's real CPU kernels, and the conventions of its GPU operators."""

import math

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, WatchedOperators, int32, operator, random

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def tensors(dtype=torch.bfloat16, queries=70, keys=90):
    return random((2, 4, queries, 32), (2, 2, keys, 32), (2, 2, keys, 32), (2, 4, queries, 32), dtype=dtype)


def masks(dtype):
    (bias,) = random((1, 4, 70, 90), dtype=dtype)
    visible = bias[0, 0] > 0
    padding = torch.zeros_like(bias[0, 0]).masked_fill(~visible, torch.finfo(dtype).min)
    visible[0] = visible[-1] = False
    return {"none": None, "bias": bias, "boolean with empty rows": visible, "lowest number": padding}


def both_ways(q, k, v, dout, **options):
    with WatchedOperators() as watched:
        scaled_dot_product_attention(q.requires_grad_(), k, v, enable_gqa=True, **options).backward(dout)
    return watched.verdicts


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask", masks(torch.float32))
def test_the_cpu_flash_kernel_passes(dtype, mask):
    verdicts = both_ways(*tensors(dtype), attn_mask=masks(dtype)[mask], is_causal=mask == "none")
    assert verdicts == [("verified", "")] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hiding", [-1e9, "lowest"])
@pytest.mark.parametrize("length", [12, 64])
def test_rows_that_a_huge_bias_hides_whole_get_wrong_gradients_unless_none_goes_through(
    dtype, hiding, length
):
    """The kernel's LSE has lost the number of keys, so backward gives each a weight of 1."""
    q, k, v, dout = tensors(dtype, length, length)
    mask = torch.zeros(length, length, dtype=dtype)
    mask[:8] = mask[:, :8] = torch.finfo(dtype).min if hiding == "lowest" else hiding
    forward, backward = both_ways(q, k, v.requires_grad_(), dout, attn_mask=mask)
    assert (forward.status, backward.status, "dv: error" in backward.detail) == ("verified", "wrong", True)
    dout[:, :, :8] = 0
    assert both_ways(q, k, v, dout, attn_mask=mask) == [("verified", "")] * 2


@pytest.mark.parametrize("seed", range(4))
def test_the_cpu_kernels_subnormal_sums_raise_no_alarm(seed):
    q, k, v, dout = random((1, 8, 180, 2), (1, 1, 180, 2), (1, 1, 180, 2), (1, 8, 180, 2), seed=seed)
    assert both_ways(q.half(), k.half(), v.half(), (dout * 1e-6).half()) == [("verified", "")] * 2


def test_the_cpu_kernels_sums_in_bfloat16_raise_no_alarm():
    q, k, v, dout = (torch.full((1, heads, 700, 16), 0.7).bfloat16() for heads in (2, 1, 1, 2))
    assert both_ways(q, k, v, dout, is_causal=True) == [("verified", "")] * 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_math_kernel_passes_and_its_bound_follows_the_dtype(dtype):
    q, k, v, _ = tensors(dtype)
    error = 1 + (8 if dtype.itemsize == 2 else 2000) * torch.finfo(dtype).eps
    for spoil, status in ((None, "verified"), (lambda result: result[0].detach().mul_(error), "wrong")):
        kernel = operator("_scaled_dot_product_attention_math", spoil=spoil)
        kernel(q.requires_grad_(), k, v, masks(dtype)["bias"], enable_gqa=True)
        assert kernel.verdict.status == status


@pytest.mark.parametrize(
    ("batch_q", "batch_k"), [((), ()), ((3,), (3,)), ((2, 3), (1, 1)), ((2, 3, 2), (3, 2))], ids=str
)
def test_the_math_kernel_takes_any_batch_axes(batch_q, batch_k):
    q, k, v = random((*batch_q, 9, 8), (*batch_k, 12, 8), (*batch_k, 12, 4), dtype=torch.float32)
    kernel = operator("_scaled_dot_product_attention_math")
    kernel(q, k, v, None, 0.0, True)
    assert kernel.verdict == ("verified", "")


def test_the_math_kernel_may_be_asked_for_less_precision():
    kernel = operator("_scaled_dot_product_attention_math")
    with torch.autocast("cpu", torch.bfloat16):
        kernel(*tensors(torch.float32)[:3], enable_gqa=True)
    assert kernel.verdict == ("verified", "")


def stand_in(name, result):
    watched = operator(name)
    watched.function = lambda *args, **kwargs: result
    return watched


def test_each_gpu_operator_aligns_its_causal_mask_in_its_own_way():
    q, k, v, _ = tensors()
    rows = [x.transpose(1, 2) for x in (q, k, v)]
    for right, bottom_right in ((0, True), (-20, False)):
        out, lse, *_ = flash_like.fa4_forward(*rows, causal=True)
        if not bottom_right:
            out, lse, *_ = flash_like.fa4_forward(rows[0], *(x[:, :right] for x in rows[1:]), causal=True)
        by_head, padded = out.transpose(1, 2), pad(lse, (0, 26), value=math.inf)
        calls = {
            "_scaled_dot_product_flash_attention": (True, (by_head, lse), (q, k, v, 0.0, True)),
            "_flash_attention_forward": (True, (out, lse), (*rows, None, None, 70, 90, 0.0, True, False)),
            "_scaled_dot_product_efficient_attention": (
                False,
                (by_head, padded),
                (q, k, v, None, True, 0.0, True),
            ),
            "_scaled_dot_product_cudnn_attention": (
                False,
                (by_head, lse[..., None]),
                (q, k, v, None, True, 0.0, True),
            ),
            "_efficient_attention_forward": (True, (out, padded), (*rows, *[None] * 5, 0.0, 2, True)),
        }
        for name, (expects_bottom_right, result, args) in calls.items():
            kernel = stand_in(name, result)
            kernel(*args)
            assert kernel.verdict.status == (
                "verified" if expects_bottom_right == bottom_right else "wrong"
            ), name


def test_the_efficient_kernel_on_packed_input_with_a_window():
    q, k, v = random(*[(1, 50, 2, 16)] * 3)
    offsets = int32(0, 20, 50)
    out, lse, *_ = flash_like.fa4_forward(q[0], k[0], v[0], offsets, offsets, causal=True, window_size_left=7)
    padded = torch.stack([pad(x, (0, 32 - x.shape[1]), value=math.nan) for x in lse.split([20, 30], 1)])
    kernel = stand_in("_efficient_attention_forward", (out[None], padded))
    for window in (8, 7):
        kernel(q, k, v, None, offsets, offsets, 30, 30, 0.0, 1, True, window_size=window)
    assert kernel.statuses == ["verified", "wrong"]


def test_a_view_of_over_two_billion_elements_is_checked_in_place():
    """Every batch entry is the same memory, which no step may expand."""
    q, k, v = random((1, 2048, 8, 128), (1, 8, 8, 128), (1, 8, 8, 128))
    out, *_ = flash_like.fa4_forward(q, k, v)
    q, k, v = (x.expand(1040, *x.shape[1:]) for x in (q, k, v))
    out = out[..., :1].expand(1040, -1, -1, -1)
    watched = Watched("fa4", "flash_attn.cute.interface:_flash_attn_fwd", flash_like.fa4_forward)
    watched.function = lambda *args: (out, None)
    watched(q, k, v[..., :1])
    assert q.numel() > 2**31
    assert watched.verdict == ("verified", "")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8], ids=str)
def test_a_mask_that_a_raw_operator_would_add_to_the_scores_is_the_callers_fault(dtype):
    q, k, v = random(*[(1, 2, 8, 16)] * 3)
    mask = torch.ones(8, 8).tril().to(dtype)
    cudnn = stand_in("_scaled_dot_product_cudnn_attention", (q, None))
    cudnn(q, k, v, mask, False)
    real = operator("_scaled_dot_product_attention_math")
    real(q, k, v, mask)
    for kernel in (cudnn, real):
        assert (kernel.verdict.status, "hides no key" in kernel.verdict.detail) == ("wrong", True)


def test_a_kernel_that_writes_into_the_mask_is_wrong():
    kernel = operator("_scaled_dot_product_attention_math")
    right = kernel.function
    kernel.function = lambda q, k, v, mask: right(q, k, v, mask.zero_())
    kernel(*random(*[(1, 2, 8, 16)] * 3, (8, 8)))
    assert kernel.verdict.detail.startswith("the kernel wrote into its input: bias")
