"""Every backend against the float64 reference, forward and backward."""

import dataclasses

import pytest
import torch

import attn
from support.cases import BY_NAME, CASES, Case
from support.target import DEVICE


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_reference(backend, build, case):
    problem = build(case)
    problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["causal", "causal-more-queries", "window-long", "packed-window", "gqa"])
def test_wide_dtypes(backend, build, name, dtype):
    problem = build(dataclasses.replace(BY_NAME[name], dtype=dtype))
    problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("name", ["C2-dim-128", "C2-dim-256"])
def test_keys_without_queries_get_exactly_zero_gradients(backend, build, name):
    problem = build(BY_NAME[name])
    poison_free_memory(problem.k)
    result = problem.run(backend=backend)
    for gradient in (result.dk, result.dv):
        assert not gradient[:4].any()
        assert not gradient[13:].any()
        assert gradient[4:13].any()


@pytest.mark.parametrize(
    "name", ["causal-more-queries", "packed-cross", "window-more-queries", "gaps", "padded"]
)
def test_blind_and_padded_rows_are_exactly_zero(backend, build, name):
    problem = build(BY_NAME[name])
    poison_free_memory(problem.q)
    result = problem.run(backend=backend)
    blind = (result.lse == -torch.inf).mT
    assert blind.any()
    assert not result.out[blind].any()
    assert not result.dq[blind].any()


@pytest.mark.parametrize(
    "case",
    [
        Case("no-keys", (3, 5), (0, 0), "packed"),
        Case("no-queries", (0, 0), (3, 5), "packed"),
        Case("nothing", (0, 0), layout="packed"),
        Case("dense-no-keys", (3, 3), (0, 0)),
        Case("dense-no-queries", (0, 0), (3, 3)),
        Case("all-padding", (3, 5), (0, 0), "padded"),
    ],
    ids=lambda case: case.name,
)
def test_empty_sides(backend, build, case):
    problem = build(case)
    result = problem.run(backend=backend)
    problem.check(result)
    assert not any(x.any() for x in (result.out, result.dq, result.dk, result.dv))


@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize("keys", [64, 200])
def test_scores_far_below_zero(backend, build, layout, keys):
    """An absent key that a kernel leaves unmasked scores 0, and exp(0 - lse) then overflows."""
    problem = build(Case("negative", (200, 200), (keys, keys), layout))
    with torch.no_grad():
        problem.q[..., 0], problem.k[..., 0] = 32, -32
    result = problem.run(backend=backend)
    assert result.lse.max() < -100
    problem.check(result)


def test_causal_aligns_bottom_right(backend, build):
    q = torch.zeros_like(build(Case("two-over-five", (2,), (5,), causal=True), training=False).q)
    v = torch.arange(5, device=DEVICE).view(1, 5, 1, 1).expand(1, 5, 2, 64).to(q.dtype)
    out = attn.attention(q, torch.ones_like(v), v, causal=True, backend=backend)
    assert out[0, 0].unique().tolist() == [1.5]
    assert out[0, 1].unique().tolist() == [2.0]


def poison_free_memory(like):
    """Leave NaN where the allocator will put the next tensors, so that an unwritten row shows."""
    blocks = [torch.full_like(like, torch.nan) for _ in range(16)]
    del blocks
