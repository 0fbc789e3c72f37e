"""Decoding over a ragged cache, whose unused keys and values are NaN or huge."""

import dataclasses

import pytest
import torch

import attn
from support.cases import Case

STEP = Case("step", (1, 1, 1, 1), (700, 0, 129, 1), "padded", heads=(8, 2), dims=(128, 128), causal=True)
CASES = (
    STEP,
    dataclasses.replace(STEP, name="several-queries", lengths_q=(3, 3, 3, 3)),
    dataclasses.replace(STEP, name="many-queries", lengths_q=(70,) * 4, lengths_kv=(766, 0, 129, 1)),
    dataclasses.replace(STEP, name="window", window_size=(200, 0)),
    dataclasses.replace(STEP, name="ungrouped", heads=(2, 2)),
)
LAYOUTS = {
    "heads-outside-tokens": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens-outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "start-of-a-longer-cache": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
}


@pytest.fixture
def cache(build):
    return lambda case: build(case, training=False).as_cache()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_reference(backend, cache, case):
    problem = cache(case)
    arguments = {**problem.arguments, "backend": backend}
    out, lse = attn.attention(*problem.inputs, **arguments, return_lse=True)
    problem.check((out, lse, None, None, None))
    for lengths in (arguments["seqlens_kv"].int(), list(case.lengths_kv)):
        out = attn.attention(*problem.inputs, **arguments | {"seqlens_kv": lengths})
        problem.check((out, None, None, None, None))


def test_a_long_prefill(backend, cache):
    """FA3 then loads whole tiles. The suites verify its own answer, before attn would mend any NaN."""
    problem = cache(dataclasses.replace(STEP, lengths_q=(1030, 1030), lengths_kv=(1300, 1031), heads=(2, 1)))
    problem.v = problem.v.nan_to_num(1e30)
    problem.check((attn.attention(*problem.inputs, **problem.arguments, backend=backend), *[None] * 4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, cache, layout):
    problem = cache(STEP)
    k, v = map(LAYOUTS[layout], (problem.k, problem.v))
    problem.check((attn.attention(problem.q, k, v, **problem.arguments, backend=backend), *[None] * 4))


def test_one_graph_follows_the_lengths(backend, cache):
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    for lengths, stance in ((STEP.lengths_kv, "default"), ((5, 700, 0, 300), "fail_on_recompile")):
        problem = cache(dataclasses.replace(STEP, lengths_kv=lengths))
        with torch.compiler.set_stance(stance):
            out, lse = compiled(*problem.inputs, **problem.arguments, return_lse=True, backend=backend)
        problem.check((out, lse, None, None, None))
