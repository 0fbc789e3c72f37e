"""Formats, offsets, strides and training features, on every backend."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn
import attn.compat
from support.cases import BY_NAME, Case
from support.target import DEVICE

EIGHT_TOKENS = Case("eight", (3, 5), layout="packed", causal=True)


@pytest.mark.parametrize(("qkv_format", "axes"), [("sbhd", (0, 1)), ("bhsd", (1, 2))])
@pytest.mark.parametrize("name", ["causal", "padded"])
def test_formats(backend, build, name, qkv_format, axes):
    problem = build(BY_NAME[name])
    inputs = (x.transpose(*axes).contiguous() for x in problem.inputs)
    out, lse = attn.attention(
        *inputs, **problem.arguments, qkv_format=qkv_format, return_lse=True, backend=backend
    )
    problem.check(problem.result(out.transpose(*axes), lse))


@pytest.mark.parametrize("name", ["causal", "packed-causal", "padded"])
def test_token_major_lse(backend, build, name):
    problem = build(BY_NAME[name])
    result = problem.run(backend=backend, lse_layout="token_major")
    assert not result.lse.requires_grad
    problem.check(result._replace(lse=result.lse.mT))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, list], ids=str)
def test_offsets_of_any_integer_type(backend, build, dtype):
    problem = build(EIGHT_TOKENS)
    cu = [0, 3, 8] if dtype is list else torch.tensor([0, 3, 8], dtype=dtype, device=DEVICE)
    problem.check(problem.run(backend=backend, seqlens_q=None, cu_seqlens_q=cu))


def test_a_larger_max_seqlen_changes_nothing(backend, build):
    problem = build(EIGHT_TOKENS)
    exact, generous = (problem.run(backend=backend, max_seqlen_q=n, max_seqlen_kv=n) for n in (5, 16))
    problem.check(generous)
    assert torch.equal(exact.out, generous.out)


def test_fused_projection_and_a_summed_loss(backend, build):
    """Slices of one tensor, and a gradient whose strides are all zero."""
    problem = build(BY_NAME["causal"])
    problem.dout = problem.dout.new_ones(()).expand_as(problem.dout)
    out = attn.attention(*torch.stack(problem.inputs, 2).unbind(2), causal=True, backend=backend)
    problem.check(problem.result(out))


def test_a_gradient_that_is_contiguous_and_misaligned(backend, build):
    problem = build(BY_NAME["causal"])
    problem.dout = torch.nn.functional.pad(problem.dout.flatten(), (1, 0))[1:].view_as(problem.dout)
    problem.check(problem.run(backend=backend))


def test_no_grad_gives_the_same_output(backend, build):
    problem = build(BY_NAME["causal"])
    with torch.no_grad():
        out, lse = attn.attention(*problem.inputs, causal=True, return_lse=True, backend=backend)
    assert not out.requires_grad
    problem.check((out, lse, None, None, None))
    with torch.inference_mode():
        out = attn.attention(*problem.inputs, causal=True, backend=backend)
    problem.check((out, None, None, None, None))


def test_a_second_derivative_is_refused(backend, build):
    problem = build(BY_NAME["causal"])
    out = attn.attention(*problem.inputs, causal=True, backend=backend)
    (dq,) = torch.autograd.grad(out.square().sum(), problem.q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"differentiate twice|derivative .* is not implemented"):
        dq.sum().backward()


def test_the_gradient_may_change_its_layout_from_call_to_call(backend, build):
    """PyTorch keeps one cuDNN plan for all of them."""
    problem = build(BY_NAME["causal"])
    for axes in ((0, 0), (1, 2), (0, 1), (0, 0)):
        problem.dout = problem.dout.transpose(*axes).contiguous().transpose(*axes)
        problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("name", ["causal", "packed-causal"])
def test_saved_tensors_may_come_back_with_other_strides(backend, build, name):
    """As under offloading."""
    problem = build(BY_NAME[name])
    with torch.autograd.graph.save_on_cpu(pin_memory=DEVICE.type == "cuda"):
        problem.check(problem.run(backend=backend))


def test_autocast(backend, build):
    problem = build(BY_NAME["causal"])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = attn.attention(problem.q.float(), problem.k.float(), problem.v, causal=True, backend=backend)
        result = problem.result(out)
    problem.check(result)


@pytest.mark.parametrize("name", ["causal-long", "packed-causal"])
def test_deterministic_backward_repeats_its_bits(backend, build, name):
    problem = build(dataclasses.replace(BY_NAME[name], deterministic=True))
    first = problem.run(backend=backend)
    problem.check(first)
    for _ in range(5):
        assert all(map(torch.equal, first, problem.run(backend=backend)))


def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(backend, build):
    problem = build(Case("batch", (150, 300, 40), (900, 2500, 50), "packed", causal=True, num_splits=1))
    together = problem.run(backend=backend)
    alone = attn.attention(
        *(problem.q[:150], problem.k[:900], problem.v[:900]),
        **{**problem.arguments, "seqlens_q": [150], "seqlens_kv": [900]},
        backend=backend,
    )
    assert torch.equal(alone, together.out[:150])


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_dropout_drops_at_its_rate_and_backward_repeats_the_mask(backend, build, layout):
    problem = build(Case("dropout", (64, 64), layout=layout), dropout_p=0.25)
    # With the identity for values, the output is the weights themselves.
    with torch.no_grad():
        problem.v.view(2, 64, 2, 64).copy_(torch.eye(64)[None, :, None])
    torch.manual_seed(0)
    result = problem.run(backend=backend, dropout_p=0.25)
    kept = result.out.view(2, 64, 2, 64) != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.015)  # 4.4 standard deviations
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept[:, :, 0], kept[:, :, 1])

    def replay(dtype):
        q, k, v = (x.detach().view(2, 64, 2, 64).to(dtype).requires_grad_() for x in problem.inputs)
        weights = (torch.einsum("bqhd,bkhd->bqhk", q, k) / 8).softmax(-1) * kept / 0.75
        out = torch.einsum("bqhk,bkhd->bqhd", weights, v)
        return out, *torch.autograd.grad(out, (q, k, v), problem.dout.view_as(out).to(dtype))

    ours = (result.out, result.dq, result.dk, result.dv)
    for got, exact, plain in zip(ours, replay(torch.float64), replay(torch.bfloat16), strict=True):
        assert (got.view_as(exact) - exact).abs().max() <= 2 * (plain - exact).abs().max() + 1e-3
    assert not torch.equal(problem.run(backend=backend, dropout_p=0.25).out, result.out)
    torch.manual_seed(0)
    assert torch.equal(problem.run(backend=backend, dropout_p=0.25).out, result.out)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_activation_checkpointing(backend, build, dropout_p, reentrant):
    problem = build(BY_NAME["causal"], dropout_p=dropout_p)
    layer = attn.DotProductAttention(causal=True, dropout_p=dropout_p, backend=backend)
    torch.manual_seed(0)
    expected = problem.result(layer(*problem.inputs))
    torch.manual_seed(0)
    out = checkpoint(layer, *problem.inputs, use_reentrant=reentrant)
    out.backward(problem.dout)
    assert torch.equal(out, expected.out)
    torch.testing.assert_close([x.grad for x in problem.inputs], list(expected[2:]))


def test_layer_drops_nothing_in_eval_mode(backend, build):
    problem = build(BY_NAME["window"])
    layer = attn.DotProductAttention(window_size=(30, 10), dropout_p=0.5, backend=backend).eval()
    problem.check(problem.result(*layer(*problem.inputs, return_lse=True)))


def test_compat_takes_fa2s_arguments_by_position(backend, build, monkeypatch):
    monkeypatch.setenv("ATTN_BACKENDS", backend)
    dense = build(dataclasses.replace(BY_NAME["window"], softmax_scale=0.2))
    dense.check(dense.result(attn.compat.flash_attn_func(*dense.inputs, 0.0, 0.2, False, (30, 10))))


def test_compat_takes_fa2s_packed_arguments_by_position(backend, build, monkeypatch):
    monkeypatch.setenv("ATTN_BACKENDS", backend)
    packed = build(EIGHT_TOKENS)
    cu = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
    out, lse, probabilities = attn.compat.flash_attn_varlen_func(
        *packed.inputs, cu, cu, 5, cu.diff().max(), 0.0, None, True, return_attn_probs=True
    )
    assert probabilities is None
    packed.check(packed.result(out, lse))


@pytest.mark.parametrize("window", [None, (3500, 0)], ids=["causal", "window wider than the keys"])
def test_one_split_gives_one_query_the_same_bits_alone_and_beside_a_prefill(backend, build, window):
    case = Case("mixed", (1, 600), (3000, 4000), "packed", (8, 2), (128, 128), causal=True, num_splits=1)
    problem = build(dataclasses.replace(case, window_size=window), training=False)
    options = {**problem.case.meaning, "num_splits": 1, "backend": backend}
    alone = problem.q[:1], problem.k[:3000], problem.v[:3000]
    with torch.no_grad():
        together = attn.attention(*problem.inputs, **problem.arguments, backend=backend)
        packed = attn.attention(*alone, qkv_format="thd", seqlens_q=[1], seqlens_kv=[3000], **options)
        dense = attn.attention(*(x[None] for x in alone), **options)
    problem.check((together, None, None, None, None))
    assert torch.equal(packed, together[:1])
    assert torch.equal(dense[0], together[:1])


@pytest.mark.parametrize("compiled", [False, True])
def test_compat_gives_zeros_to_tokens_after_the_last_sequence(backend, build, monkeypatch, compiled):
    monkeypatch.setenv("ATTN_BACKENDS", backend)
    problem = build(EIGHT_TOKENS)
    padded = (
        torch.cat([x.detach(), x.new_full((3, 2, 64), torch.nan)]) for x in (*problem.inputs, problem.dout)
    )
    problem.q, problem.k, problem.v, problem.dout = (x.requires_grad_() for x in padded)
    cu, varlen = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE), attn.compat.flash_attn_varlen_func
    torch.compiler.reset()
    varlen = torch.compile(varlen, fullgraph=True, backend="aot_eager") if compiled else varlen
    out, lse, _ = varlen(*problem.inputs, cu, cu, 5, 5, causal=True, return_attn_probs=True)
    result = problem.result(out, lse)
    problem.check(result)
    assert not any(x[8:].any() for x in (result.out, result.dq, result.dk, result.dv))
