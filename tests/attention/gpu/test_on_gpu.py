"""What only a GPU can show: graph capture, host reads, and the automatic choice among real kernels."""

import contextlib
import warnings

import pytest
import torch

import attn
from attn.selection import rankings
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


def test_e2_graph_replay_follows_offsets_overwritten_in_place(backend, build):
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


@pytest.mark.parametrize("name", ["causal", "packed-causal", "window", "gqa"])
def test_automatic_choice_is_a_fused_kernel(name, monkeypatch):
    problem = BY_NAME[name].build(DEVICE)
    assert attn.explain(*problem.inputs, **problem.arguments).backend != "math"
    problem.check(problem.run())
    # A measurement may put PyTorch's flash first.
    monkeypatch.setattr(rankings, "ranking", lambda call: None)
    expected = set(BACKENDS) - {"math"} | {"cudnn"}
    if capability()[0] == 12 and expected_refusal("cudnn", problem.case, capability()):
        expected.add("sdpa")  # There it ranks above FA4.
    assert attn.explain(*problem.inputs, **problem.arguments).backend in expected


def test_d2_large_head_dimension_runs_in_linear_memory():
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
