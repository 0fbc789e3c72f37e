"""Gradients through the returned LSE."""

import pytest
import torch

import attn
from support import reference
from support.cases import BY_NAME


def with_sinks(out, lse):
    return out * torch.sigmoid(lse - 4).mT[..., None].to(out.dtype)


def lse_alone(out, lse):
    return lse.nan_to_num(neginf=0).mT[..., None].to(out.dtype).expand_as(out) / 8


def check(problem, gradients, head):
    """By the project's rule, against autograd through the reference."""

    def through_reference(dtype):
        q, k, v = (x.detach().flatten(0, -3).nan_to_num().to(dtype).requires_grad_() for x in problem.inputs)
        loss = 0 * v.sum()
        for (start_q, length_q), (start_kv, length_kv) in zip(problem.spans_q, problem.spans_kv, strict=True):
            rows, keys = slice(start_q, start_q + length_q), slice(start_kv, start_kv + length_kv)
            result = head(*reference.attend_one(q[rows], k[keys], v[keys], **problem.case.meaning))
            loss = loss + (result * problem.dout.flatten(0, -3)[rows].to(dtype)).sum()
        return torch.autograd.grad(loss, (q, k, v))

    exact, plain = through_reference(torch.float64), through_reference(problem.q.dtype)
    for name, got, want, baseline in zip(("dq", "dk", "dv"), gradients, exact, plain, strict=True):
        reference.assert_close(name, got.flatten(0, -3), want, baseline, problem.q.dtype)


def gradients(problem, head, function=attn.attention, **arguments):
    result = head(*function(*problem.inputs, **problem.arguments, return_lse=True, **arguments))
    return torch.autograd.grad(result, problem.inputs, problem.dout.nan_to_num())


@pytest.mark.parametrize("name", ["causal", "causal-more-queries", "packed-gqa", "padded", "float16"])
def test_sinks_written_by_hand_get_their_true_gradients(backend, build, name):
    problem = build(BY_NAME[name])
    check(problem, gradients(problem, with_sinks, lse_grad=True, backend=backend), with_sinks)


def test_a_loss_on_the_lse_alone(backend, build):
    problem = build(BY_NAME["causal"])
    check(problem, gradients(problem, lse_alone, lse_grad=True, backend=backend), lse_alone)


def test_compiled(backend, build):
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    problem = build(BY_NAME["causal"])
    check(problem, gradients(problem, with_sinks, compiled, lse_grad=True, backend=backend), with_sinks)


def test_without_it_the_lse_stays_detached(backend, build):
    problem = build(BY_NAME["causal"])
    detached = gradients(problem, with_sinks, backend=backend)
    assert detached[0].isfinite().all()
    with pytest.raises(AssertionError, match="dq is off by"):
        check(problem, detached, with_sinks)
