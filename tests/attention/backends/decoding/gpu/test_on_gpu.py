"""What only a GPU can show of the decoding kernel: graphs, streams, waits and very large caches."""

import contextlib

import pytest
import torch

import attn
from support.cases import Case
from support.models import GROUPED, IDS, PADDING, build
from support.target import DEVICE

pytestmark = pytest.mark.calls("decoding")


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def masked_step(keys):
    case = Case("step", (1, 1), (keys, keys), heads=(8, 2), dims=(128, 128), mask="bool", mask_axes="bk")
    return case.build(DEVICE).for_inference()


@pytest.mark.parametrize("keys", [300, 5000])
def test_a_graph_follows_the_mask(keys):
    problem = masked_step(keys)
    assert attn.explain(*problem.inputs, **problem.arguments).backend == "triton"
    attn.attention(*problem.inputs, **problem.arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn.attention(*problem.inputs, **problem.arguments)
    problem.arguments["attn_mask"].logical_not_()
    graph.replay()
    problem.check((out, None, None, None, None))


def test_pages_are_read_in_place_and_a_graph_follows_their_table():
    problem = (
        Case("pages", (1, 1), (4000, 2500), "padded", heads=(8, 2), dims=(128, 128)).build(DEVICE).as_cache()
    )
    k, v, pages = problem.pages(16)
    table, lengths = pages.flip(0), problem.arguments["seqlens_kv"].flip(0).int()
    arguments = {"block_table": table, "seqlens_kv": lengths, "backend": "triton"}
    with torch.profiler.profile():  # The verifier allocates nothing under it.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        attn.attention(problem.q, k, v, **arguments)
        assert torch.cuda.max_memory_allocated() - before < k.nbytes / 4
    attn.attention(problem.q, k, v, **arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn.attention(problem.q, k, v, **arguments)
    table.copy_(pages)
    lengths.copy_(lengths.flip(0))
    graph.replay()
    problem.check((out, None, None, None, None))


def test_a_graph_follows_a_long_row_through_a_large_batch():
    """The shares are worked out on the GPU, from more lengths than one pass takes."""
    lengths = (*range(299), 3000)
    problem = (
        Case("serving", (2,) * 300, lengths, "padded", heads=(4, 1), causal=True).build(DEVICE).as_cache()
    )
    right = problem.arguments["seqlens_kv"].int()
    live = right.flip(0)
    arguments = {"seqlens_kv": live, "causal": True, "backend": "triton"}
    attn.attention(*problem.inputs, **arguments | {"seqlens_kv": right})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn.attention(*problem.inputs, **arguments)
    live.copy_(right)
    graph.replay()
    problem.check((out, None, None, None, None))


def test_it_runs_on_the_current_stream():
    problem = masked_step(5000)
    q = torch.zeros_like(problem.q)
    attn.attention(q, problem.k, problem.v, **problem.arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = attn.attention(q.copy_(problem.q), problem.k, problem.v, **problem.arguments)
    torch.cuda.synchronize()
    problem.check((out, None, None, None, None))


def test_splits_are_joined_alike_whichever_finishes_last():
    """On two streams at once, and with two sets of queries in turn, so that a stale part would show."""
    case = Case("step", (1,) * 3, (9000,) * 3, heads=(8, 2), dims=(128, 128), mask="bool", mask_axes="bk")
    problem = case.build(DEVICE).for_inference()
    queries, streams = (problem.q, -problem.q), (torch.cuda.Stream(), torch.cuda.Stream())
    expected = [attn.attention(q, problem.k, problem.v, **problem.arguments) for q in queries]
    problem.check((expected[0], None, None, None, None))
    torch.cuda.synchronize()
    found = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5 * 10**8)  # until all are queued
    for turn in range(800):
        with torch.cuda.stream(streams[turn // 2 % 2]):
            found.append(attn.attention(queries[turn % 2], problem.k, problem.v, **problem.arguments))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(found), torch.stack(expected * 400))


@pytest.mark.parametrize("apart", ["rows", "keys"])
def test_a_cache_that_spans_more_than_32_bits(apart):
    problem = masked_step(300)
    strides = (2**31 + 2**20, 256, 128, 1) if apart == "rows" else (256, 2**23, 128, 1)
    memory = torch.empty(2**32, dtype=problem.k.dtype, device=DEVICE)
    k, v = (
        memory.as_strided(x.shape, strides, offset).copy_(x)
        for x, offset in ((problem.k, 0), (problem.v, 2**19))
    )
    problem.check((attn.attention(problem.q, k, v, **problem.arguments), None, None, None, None))


def test_keys_too_far_apart_for_32_bits_within_a_block():
    problem = masked_step(70)
    memory = torch.empty(2**32, dtype=problem.k.dtype, device=DEVICE)
    k = memory.as_strided(problem.k.shape, (256, 2**25 + 2**23, 128, 1)).copy_(problem.k)
    problem.check((attn.attention(problem.q, k, problem.v, **problem.arguments), None, None, None, None))


def test_a_models_step_never_waits_for_the_gpu():
    attn.integrations.transformers.register()
    model = build("llama", GROUPED).to(DEVICE, torch.bfloat16)
    ids, padding = IDS.to(DEVICE), PADDING["left"].to(DEVICE)
    with torch.no_grad():
        cache = model(ids[:, :-1], padding[:, :-1]).past_key_values
        with never_waiting():
            logits = model(ids[:, -1:], padding, past_key_values=cache).logits
    assert logits.isfinite().all()
