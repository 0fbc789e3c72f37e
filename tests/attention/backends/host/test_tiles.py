"""The parts of the tiled backends that a CPU call does not reach by itself."""

import dataclasses

import pytest
import torch

import attn
from attn.backends import BACKENDS
from attn.execution.layer import Layer
from attn.selection import dispatch
from attn.spec.call import Extent, Offsets
from attn.spec.operands import Operands
from support import reference
from support.cases import BY_NAME, Case


@pytest.mark.parametrize("name", ["packed", "packed-cross", "packed-window"])
def test_math_needs_no_host_offsets(name):
    case = dataclasses.replace(BY_NAME[name], dtype=torch.float32)
    problem = case.build("cpu")
    cu_q, cu_kv = (torch.tensor((0, *side)).cumsum(0).int() for side in case.sides)
    extent = Extent.unread(len(cu_q) - 1, len(problem.q), len(problem.k))
    call = case.call("cpu", None)._replace(extent=extent)
    plan = dispatch.Plan(call, BACKENDS["math"], dispatch.explanation(call, "math"), (), {})
    layer = Layer(plan, Offsets(cu_q, cu_kv, None, None, extent))
    problem.check(problem.result(*layer.run(Operands(*problem.inputs), needs_lse=True)))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_fused_kernels_decline(scale):
    problem = Case("scale", (9, 9), causal=True, softmax_scale=scale, dtype=torch.float32).build("cpu")
    problem.check(problem.run())


@pytest.mark.parametrize("field", reference.Result._fields)
def test_the_judge_rejects_a_mask_that_is_off_by_one(field):
    problem = BY_NAME["window"].build("cpu")
    wrong = problem.run(window_size=(30, 11))
    with pytest.raises(AssertionError, match=f"{field} is off by"):
        problem.check(problem.run()._replace(**{field: getattr(wrong, field)}))


def largest_allocation(function):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        function()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("mask", [{"causal": True}, {"window_size": (19_000, 7)}], ids=str)
def test_a_mask_over_long_keys_is_not_stored(mask):
    q, k = torch.ones(1, 512, 1, 8, requires_grad=True), torch.ones(1, 20_000, 1, 8)
    assert largest_allocation(lambda: attn.attention(q, k, k, **mask).sum().backward()) < 512 * 20_000 / 8


@pytest.mark.parametrize("backend", ["sdpa", "math"])
def test_a_cpu_reads_a_cache_in_place(backend):
    q, k = torch.ones(8, 1, 1, 64), torch.ones(8, 1000, 1, 64)
    lengths = torch.arange(990, 998)
    assert (
        largest_allocation(lambda: attn.attention(q, k, k, seqlens_kv=lengths, backend=backend))
        < k.nbytes / 16
    )


@pytest.mark.parametrize("masked", [False, True])
def test_one_query_copies_no_keys_for_the_heads_of_a_group(masked):
    q, k = torch.ones(2, 1, 16, 64), torch.ones(2, 2, 1000, 64).transpose(1, 2)
    mask = torch.ones(2, 1, 1, 1000, dtype=torch.bool) if masked else None
    assert largest_allocation(lambda: attn.attention(q, k, k, attn_mask=mask, backend="math")) < k.nbytes
