"""Sinks, ALiBi and explicit masks."""

import pytest
import torch

import attn
from support.cases import BY_NAME, WITH_OPTIONAL_TENSORS, Case


@pytest.mark.parametrize("case", WITH_OPTIONAL_TENSORS, ids=lambda case: case.name)
def test_matches_reference(backend, build, case):
    problem = build(case)
    problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("name", ["sinks", "alibi-packed", "everything"])
def test_fullgraph(backend, build, name):
    torch.compiler.reset()
    problem = build(BY_NAME[name])
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    problem.check(problem.run(compiled, backend=backend))


def test_a_mask_over_a_static_cache(backend, build):
    case = Case("static", (1, 1), (1024, 1024), heads=(8, 2), dims=(128, 128), mask="bool", mask_axes="bk")
    problem = build(case, training=False).for_inference()
    problem.check((attn.attention(*problem.inputs, **problem.arguments, backend=backend), *[None] * 4))


def test_sinks_are_learned_when_nothing_else_is(backend, build):
    problem = build(BY_NAME["sinks"])
    out = attn.attention(*(x.detach() for x in problem.inputs), **problem.arguments, backend=backend)
    problem.check((out, *[None] * 4, *torch.autograd.grad(out, problem.optional["sinks"], problem.dout)))


def test_the_dtypes_lowest_number_hides_a_key(backend, build):
    problem = build(BY_NAME["mask-additive-causal"])
    mask = problem.optional["attn_mask"]
    problem.check(problem.run(backend=backend, attn_mask=mask.clamp(min=torch.finfo(mask.dtype).min)))
