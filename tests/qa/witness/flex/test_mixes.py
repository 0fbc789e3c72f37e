"""Compiled FlexAttention on a GPU. The suite's verifier judges each call, and must raise no false alarm."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

BATCH, HEADS, LENGTH = 2, 4, 384


def masks():
    documents = (torch.arange(LENGTH, device="cuda") // torch.tensor([[90], [200]], device="cuda")).int()
    prefixes = torch.tensor([50, 300], device="cuda")
    return {
        "none": None,
        "causal": lambda b, h, q, k: q >= k,
        "a window for each head": lambda b, h, q, k: (q >= k) & (q - k < 40 * (h + 1)),
        "documents": lambda b, h, q, k: (documents[b, q] == documents[b][k]) & (q >= k),
        "prefix": lambda b, h, q, k: (k < prefixes[b]) | (q >= k),
        "rows that see no key": lambda b, h, q, k: (q - k > 130) & ((q + k) % 3 != 0),
    }


def scores(dtype):
    slopes = torch.exp2(-torch.arange(1, HEADS + 1, device="cuda") * 2.0).to(dtype)
    table = torch.randn(HEADS, 2 * LENGTH, device="cuda", requires_grad=True)
    return {
        "none": None,
        "softcap": lambda score, b, h, q, k: 2 * torch.tanh(score / 2),
        "alibi": lambda score, b, h, q, k: score - slopes[h] * (q - k).abs(),
        "damped": lambda score, b, h, q, k: score / (1 + (q - k).abs() / (64 + 64 * b)),
        "learned bias": lambda score, b, h, q, k: torch.where(
            k < 4, score * 2, score + table[h, q - k + LENGTH]
        ),
    }


MASKS = ["none", "causal", "a window for each head", "documents", "prefix", "rows that see no key"]
SCORES = ["none", "softcap", "alibi", "damped", "learned bias"]


@pytest.mark.calls("flex:forward", "flex:backward")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("mask", MASKS)
def test_compiled_agrees_with_eager(mask, score):
    number = MASKS.index(mask) + SCORES.index(score)
    dtype, key_heads = (torch.bfloat16, torch.float16)[number % 2], (HEADS, 2, 1)[number % 3]
    torch.manual_seed(number)
    torch.compiler.reset()
    q, k, v, dout = (
        torch.randn(BATCH, heads, LENGTH, 64, device="cuda", dtype=dtype, requires_grad=True)
        for heads in (HEADS, key_heads, key_heads, HEADS)
    )
    function = masks()[mask]
    blocks = function and create_block_mask(function, BATCH, HEADS, LENGTH, LENGTH)
    options = {"score_mod": scores(dtype)[score], "block_mask": blocks, "enable_gqa": True}
    if score == "learned bias":  # With more stages, its tiles do not fit a GPU's shared memory.
        options["kernel_options"] = {"num_stages": 1}
    results = []
    for attend in (torch.compile(flex_attention, fullgraph=True), flex_attention):
        out, extra = attend(q, k, v, **options, return_aux=AuxRequest(lse=True))
        loss = (out * dout).sum() + (extra.lse.clamp(min=-1e4).sum() if number % 4 == 0 else 0)
        results.append((out, *torch.autograd.grad(loss, (q, k, v))))
    for compiled, eager in zip(*results, strict=True):
        assert (compiled - eager).float().norm() < 8 * torch.finfo(dtype).eps * eager.float().norm()
