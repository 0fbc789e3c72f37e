"""A query whose true output is NaN never gets a finite one."""

import pytest
import torch

import attn
from support import reference
from support.cases import Case
from support.target import DEVICE


def assert_shows(problem, out):
    spans, options = (problem.spans_q, problem.spans_kv), problem.case.meaning | problem.optional
    exact = reference.attend(*problem.inputs, problem.dout, torch.float64, *spans, **options)
    lost = ~exact.out.isfinite().all(-1) & (exact.lse != -torch.inf).mT
    assert lost.any()
    assert not out[lost].isfinite().all(-1).any()


@pytest.mark.parametrize("keys", [1, 4, 17, 600])
@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_query_has_a_nan_output_and_lse_and_spoils_no_other(backend, build, keys, causal):
    problem = build(
        Case("nan", (min(keys, 4),) * 2, (keys,) * 2, causal=causal), training=False
    ).for_inference()
    problem.q[0, 0, 0, 3] = torch.nan
    out, lse = attn.attention(*problem.inputs, **problem.arguments, return_lse=True, backend=backend)
    for found in (out, attn.attention(*problem.inputs, **problem.arguments, backend=backend)):
        assert found[0, 0, 0].isnan().all()
        assert found.isnan().any(-1).sum() == 1
    assert lse.isnan().nonzero().tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    "case",
    [
        Case("dense", (4, 4)),
        Case("packed", (1, 5), layout="packed", causal=True),
        Case("window", (9, 9), window_size=(2, 1)),
        Case("sinks", (4, 4), sinks=True),
        Case("mask", (40, 40), mask="additive"),
    ],
    ids=lambda case: case.name,
)
def test_nan_or_infinity_in_any_tensor(backend, build, case):
    outputs = []
    for name in ("q", "k", "v", "attn_mask", "sinks"):
        for value in (torch.nan, torch.inf)[: 1 if name == "sinks" else 2]:
            problem = build(case).for_inference()
            if (x := vars(problem).get(name, problem.optional.get(name))) is None:
                continue
            problem.q[..., 0], problem.k[..., 0] = 1, 1  # so that an infinite score is positive
            x.view(-1)[0] = value
            outputs.append((problem, attn.attention(*problem.inputs, **problem.arguments, backend=backend)))
    for problem, out in outputs:
        assert_shows(problem, out)


def test_a_nan_query_over_a_cache(backend, build):
    case = Case("cache", (2, 2), (3000, 4), "padded", heads=(8, 2), dims=(128, 128))
    problem = build(case, training=False).as_cache()
    problem.q[:, 0, 0, 0] = torch.nan
    assert_shows(problem, attn.attention(*problem.inputs, **problem.arguments, backend=backend))


def test_the_gradients_of_a_nan_query(backend, build):
    problem = build(Case("nan", (4, 4)))
    problem.q.data[0, 0, 0, 0] = torch.nan
    result = problem.run(backend=backend)
    assert result.dq[0, 0, 0].isnan().all()
    assert result.dv[0, :, 0].isnan().all()


def test_an_output_and_an_lse_of_zero_may_be_right(backend, build):
    problem = build(Case("zeros", (4, 4), causal=True))
    problem.q, problem.v = (
        torch.zeros_like(x, device=DEVICE).requires_grad_() for x in (problem.q, problem.v)
    )
    problem.check(problem.run(backend=backend))
