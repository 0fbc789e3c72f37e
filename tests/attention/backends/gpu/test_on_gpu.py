"""What only a GPU can show: graph capture, host reads, and the automatic choice among real kernels."""

import contextlib
import dataclasses
import functools
import warnings

import pytest
import torch

import attn
import attn.backends
from attn.backends.base import NOT_IN_BUILD
from attn.selection import rankings
from attn.spec.call import Extent, gpu_of
from support.cases import BY_NAME, Case
from support.refusals import expected_refusal
from support.serving import capability
from support.target import BACKENDS, DEVICE


@contextlib.contextmanager
def counted_reads():
    """Collects one entry for each device-to-host copy."""
    reads = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield reads
        torch.cuda.synchronize()
    events = profile.events()
    assert events, "the profiler saw nothing"
    reads += [event.name for event in events if "DtoH" in event.name]


def added_memory(function):
    """Under the profiler, where attn-qa's verifier allocates nothing."""
    with counted_reads():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before


def test_graph_replay_follows_offsets_overwritten_in_place(backend, build):
    problem = build(Case("E2", (32, 480), layout="packed", causal=True))
    cu = torch.tensor([0, 256, 512], dtype=torch.int32, device=DEVICE)
    arguments = {
        "seqlens_q": None,
        "seqlens_kv": None,
        "cu_seqlens_q": cu,
        "max_seqlen_q": 512,
        "backend": backend,
    }
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        problem.run(**arguments)
    with torch.cuda.graph(graph, stream=stream):
        replayed = problem.run(**arguments)
    cu.copy_(torch.tensor([0, 32, 512]))
    graph.replay()
    problem.check(replayed)
    torch.testing.assert_close(replayed.out, problem.run(**arguments).out)


def test_raw_offsets_cost_one_read_and_a_packing_or_compiled_call_none(backend, build):
    problem = build(BY_NAME["packed-cross"])
    lengths = {name: problem.arguments[name] for name in ("seqlens_q", "seqlens_kv")}
    packed = {"packing": attn.Packing(**lengths), **dict.fromkeys(lengths)}
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    for function, arguments, expected in ((None, {}, 1), (None, packed, 0), (compiled, {}, 0)):
        problem.run(function, backend=backend, **arguments)
        with counted_reads() as reads:
            problem.run(function, backend=backend, **arguments)
        assert len(reads) == expected


def test_offsets_with_bounds_are_read_once_until_they_change(backend, build):
    if backend == "math":
        pytest.skip("expected refusal: math does not take offsets that stay on the GPU")
    problem = build(Case("layers", (32, 480), layout="packed", causal=True))
    cu = torch.tensor([0, 256, 512], dtype=torch.int32, device=DEVICE)
    arguments = {
        "seqlens_q": None,
        "seqlens_kv": None,
        "cu_seqlens_q": cu,
        "max_seqlen_q": 480,
        "backend": backend,
    }
    problem.run(**arguments)
    cu.data[1] = 32  # leaves no trace, so the check is stale
    with counted_reads() as reads:
        result = problem.run(**arguments)
    assert not reads
    problem.check(result)
    cu[1] = 8
    with pytest.raises(ValueError, match=r"max_seqlen_q is 480, but .* 504 tokens"):
        problem.run(**arguments)


def test_offsets_may_be_overwritten_before_backward(backend, build):
    problem = build(Case("reused", (32, 480), layout="packed", causal=True))
    cu = torch.tensor([0, 32, 512], dtype=torch.int32, device=DEVICE)
    arguments = {"qkv_format": "thd", "causal": True, "max_seqlen_q": 480, "backend": backend}
    out = attn.attention(*problem.inputs, cu_seqlens_q=cu, **arguments)
    cu[1] = 256
    problem.check(problem.result(out))


def test_offsets_made_in_inference_mode_are_checked_in_every_call():
    q = torch.zeros(8, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    with torch.inference_mode():
        cu = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
        attn.attention(q, q, q, qkv_format="thd", cu_seqlens_q=cu, max_seqlen_q=8)
        cu[2] = 9
        with pytest.raises(ValueError, match="describes 9 tokens"):
            attn.attention(q, q, q, qkv_format="thd", cu_seqlens_q=cu, max_seqlen_q=8)


def test_a_cache_is_read_in_place_and_a_graph_follows_its_lengths(backend, build):
    if backend in ("cudnn", "math"):
        pytest.skip(f"expected refusal: {backend} does not take a cache in place")
    case = Case("cache", (1, 1), (4000, 2500), "padded", heads=(8, 2), dims=(128, 128))
    problem = build(case, training=False).as_cache()
    inputs = problem.inputs
    lengths = torch.tensor([7, 9], dtype=torch.int32, device=DEVICE)
    attn.attention(*inputs, seqlens_kv=lengths, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn.attention(*inputs, seqlens_kv=lengths, backend=backend)
    lengths.copy_(torch.tensor(case.lengths_kv))
    graph.replay()
    problem.check((out, None, None, None, None))
    assert out.isfinite().all()
    step = functools.partial(attn.attention, *inputs, seqlens_kv=lengths, backend=backend)
    assert added_memory(step) < problem.k.nbytes / 4
    lengths += 3
    with pytest.raises(ValueError, match="seqlens_kv holds 4003, but k has a length of 4002"):
        attn.attention(*inputs, seqlens_kv=lengths, backend=backend)


@pytest.mark.parametrize("training", [False, True], ids=["cache", "training"])
def test_compiled_with_cuda_graphs(backend, build, training):
    """PyTorch refuses a program that keeps a tensor from its first run. No other test has these sizes."""
    if training:
        problem = build(Case("graphs", (150,) * 3, (290,) * 3, causal=True))
    else:
        case = Case("graphs", (1, 1, 1), (900, 50, 400), "padded", heads=(8, 2), dims=(128, 128))
        problem = build(case, training=False).as_cache()
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, mode="reduce-overhead")
    for _ in ("warm up", "capture", "replay"):
        torch.compiler.cudagraph_mark_step_begin()
        out = compiled(*problem.inputs, **problem.arguments, backend=backend)
        problem.check(problem.result(out) if training else (out, None, None, None, None))


def test_pages_are_read_in_place_and_a_graph_follows_their_table(backend, build):
    if backend not in ("fa2", "fa3", "fa4"):
        pytest.skip(f"expected refusal: {backend} does not take pages in place")
    case = Case("pages", (1, 1), (4000, 2500), "padded", heads=(8, 2), dims=(128, 128))
    call = case.call(DEVICE, gpu_of(DEVICE))._replace(needs_grad=False, extent=Extent.of_cache(2, 1, 4096))
    call = call._replace(optional=("used_kv", "block_table"), page_size=256)
    for reason in attn.backends.BACKENDS[backend].refusals(call):
        assert reason.startswith(NOT_IN_BUILD)
        pytest.skip(reason)
    problem = build(case, training=False).as_cache()
    k, v, pages = problem.pages(256)
    table, lengths = pages.flip(0), problem.arguments["seqlens_kv"].flip(0).int()
    step = functools.partial(
        attn.attention, problem.q, k, v, block_table=table, seqlens_kv=lengths, backend=backend
    )
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    table.copy_(pages)
    lengths.copy_(lengths.flip(0))
    graph.replay()
    problem.check((out, None, None, None, None))
    assert out.isfinite().all()
    assert added_memory(step) < k.nbytes / 4


@pytest.mark.parametrize("name", ["causal", "packed-causal", "window", "gqa"])
def test_automatic_choice_is_a_fused_kernel(name, monkeypatch):
    case = BY_NAME[name]
    # cuDNN is passed over for dense lengths that may change from call to call.
    problem = (dataclasses.replace(case, lengths_q=(256, 256)) if case.layout == "dense" else case).build(
        DEVICE
    )
    assert attn.explain(*problem.inputs, **problem.arguments).backend != "math"
    problem.check(problem.run())
    # A measurement may put PyTorch's flash first.
    monkeypatch.setattr(rankings, "ranking", lambda call: None)
    expected = set(BACKENDS) - {"math"} | {"cudnn"}
    if capability()[0] == 12 and expected_refusal("cudnn", problem.case, capability()):
        expected.add("sdpa")  # There it ranks above FA4.
    assert attn.explain(*problem.inputs, **problem.arguments).backend in expected


def test_large_head_dimension_runs_in_linear_memory():
    q = torch.randn(1, 8192, 8, 512, dtype=torch.bfloat16, device=DEVICE)
    k, v = torch.randn(2, 1, 8192, 2, 512, dtype=torch.bfloat16, device=DEVICE)
    assert attn.explain(q, k, v).backend == "sdpa"
    with warnings.catch_warnings(action="error", category=attn.FallbackWarning):
        out = attn.attention(q, k, v)
    torch.testing.assert_close(
        out[:, :64], attn.attention(q[:, :64], k, v, backend="math"), atol=1e-3, rtol=1e-2
    )


def test_falling_to_math_warns_once_with_the_reasons():
    q = torch.randn(1, 16, 2, 24, dtype=torch.float64, device=DEVICE)
    with pytest.warns(attn.FallbackWarning, match="no float64 kernel") as caught:
        attn.attention(q, q, q), attn.attention(*[q[:, :9]] * 3)
    assert len(caught) == 1
