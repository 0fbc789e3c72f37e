"""FlashAttention's interface on each backend. `../host/test_arguments.py` has what needs no kernel."""

import dataclasses

import pytest
import torch

from attn import compat
from support import reference
from support.cases import BY_NAME, Case
from support.target import DEVICE

STEP = Case("step", (3, 3), (140, 7), "padded", heads=(8, 2), dims=(128, 128), causal=True)
PACKED = Case("packed", (3, 5), layout="packed", causal=True)


@pytest.fixture(autouse=True)
def only_this_backend(backend, monkeypatch):
    monkeypatch.setenv("ATTN_BACKENDS", backend)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("stacked", ["qkv", "kv"])
@pytest.mark.parametrize("case", [BY_NAME["causal"], PACKED], ids=["dense", "varlen"])
def test_stacked_forms(build, case, stacked):
    problem, cu = build(case), integers([0, 3, 8])
    q, k, v = problem.inputs
    inputs = [torch.stack([q, k, v], -3)] if stacked == "qkv" else [q, torch.stack([k, v], -3)]
    if case is PACKED:
        inputs += [cu, 5] if stacked == "qkv" else [cu, cu, 5, 5]
    function = getattr(compat, f"flash_attn_{'varlen_' * (case is PACKED)}{stacked}packed_func")
    problem.check(problem.result(function(*inputs, 0.0, None, True)))


def test_an_odd_head_dimension_is_padded_and_keeps_its_scale(build):
    build(BY_NAME["causal"])
    problem = dataclasses.replace(BY_NAME["causal"], dims=(59, 59)).build(DEVICE)
    problem.check(
        problem.result(*compat.flash_attn_func(*problem.inputs, causal=True, return_attn_probs=True)[:2])
    )


def test_seqused_leaves_out_the_end_of_each_sequence(build):
    problem = build(dataclasses.replace(PACKED, lengths_kv=(4, 2), layout="padded"))
    q, k, v = problem.inputs
    cu_q, cu_k = (integers([0, 1, 2]) * x.shape[1] for x in (q, k))
    out = compat.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)),
        *(cu_q, cu_k, q.shape[1], k.shape[1]),
        causal=True,
        seqused_q=integers([3, 5]),
        seqused_k=integers([4, 2]),
    )
    problem.check(problem.result(out.view_as(q)))


@pytest.mark.parametrize("spelling", ["fa2", "fa3", "fa3's cache"])
def test_packed_queries_over_pages(build, spelling):
    case = dataclasses.replace(STEP, lengths_q=(3, 5), layout="packed")
    problem = build(case, training=False).for_inference()
    k, v, table = problem.pages(16)
    q, cu_q, used = torch.cat([problem.q, problem.q]), integers([0, 3, 8]), integers([140, 7])
    if spelling == "fa2":
        lengths = cu_q, integers([0, 140, 147]), 5, 140
        out = compat.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)
    elif spelling == "fa3":
        pages = {"seqused_k": used, "page_table": table}
        out = compat.flash_attn_varlen_func(q, k, v, cu_q, None, 5, 140, causal=True, **pages)
    else:
        pages = {"cache_seqlens": used, "page_table": table, "cu_seqlens_q": cu_q, "max_seqlen_q": 5}
        out = compat.flash_attn_with_kvcache(q, k, v, causal=True, **pages)
    problem.check((out[:8], None, None, None, None))
    assert not out[8:].any()


def rotated(x, angles, interleaved):
    """Each pair of the first dimensions, as a complex number."""
    cos, sin = (f(angles).to(x.dtype).double()[:, :, None] for f in (torch.cos, torch.sin))
    head, rest = x.double().tensor_split([2 * angles.shape[-1]], -1)
    pairs = head.unflatten(-1, (-1, 2)) if interleaved else head.unflatten(-1, (2, -1)).mT
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin))
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), rest], -1).to(x.dtype)


@pytest.mark.parametrize(
    "uses",
    ["", "rotary rows", "rotary interleaved leftpad", "rotary pages unmasked", "pages leftpad compiled"],
)
def test_appending_to_a_cache(build, uses):
    build(STEP, training=False)
    generator = torch.Generator().manual_seed(0)
    q, k, v, *caches = (
        torch.randn(*shape, 128, generator=generator).to(DEVICE, torch.bfloat16)
        for shape in ((2, 3, 8), (2, 3, 2), (2, 3, 2), (3, 160, 2), (3, 160, 2))
    )
    lengths, rows, leftpad = [126, 4], [2, 0] if "rows" in uses else [0, 1], [17 * ("leftpad" in uses), 0]
    causal, interleaved = "unmasked" not in uses, "interleaved" in uses
    arguments = {"cache_seqlens": integers(lengths), "causal": causal, "return_softmax_lse": True}
    true_q, true_k = q, k
    if "rotary" in uses:
        angles = 6 * torch.rand(160, 32, generator=generator).to(DEVICE)
        arguments.update(rotary_cos=angles.cos().to(q.dtype), rotary_sin=angles.sin().to(q.dtype))
        own = torch.stack([angles[length : length + 3] for length in lengths])
        true_q, true_k = rotated(q, own if causal else own[:, :1], interleaved), rotated(k, own, interleaved)
    expected = [cache.clone() for cache in caches]
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        expected[0][row, length : length + 3], expected[1][row, length : length + 3] = true_k[index], v[index]
    if "rows" in uses:
        arguments["cache_batch_idx"] = integers(rows)
    if "leftpad" in uses:
        arguments["cache_leftpad"] = integers(leftpad)
    if "pages" in uses:  # in reverse order
        caches = [cache.view(30, 16, 2, 128).flip(0) for cache in caches]
        arguments["block_table"] = integers(range(29, 9, -1)).view(2, 10)
    function = compat.flash_attn_with_kvcache
    if "compiled" in uses:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")

    out, lse = function(q, *caches, k, v, rotary_interleaved=interleaved, **arguments)

    spans = [(160 * row + pad, n + 3 - pad) for row, n, pad in zip(rows, lengths, leftpad, strict=True)]
    result = out, lse, None, None, None
    reference.assert_matches(result, true_q, *expected, torch.zeros_like(q), None, spans, causal=causal)
    for cache, wanted in zip(caches, expected, strict=True):
        torch.testing.assert_close((cache.flip(0) if "pages" in uses else cache).view_as(wanted), wanted)
    assert arguments["cache_seqlens"].tolist() == lengths
