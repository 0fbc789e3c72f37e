"""Calls past a backend's capacity, which is made small here. `../large` has the real sizes."""

import pytest
import torch

import attn
from attn.backends import BACKENDS
from attn.backends.base import Capacity
from attn.selection import dispatch
from support.cases import BY_NAME


@pytest.fixture
def limit(backend, monkeypatch):
    """Sets the capacity, and gives the list of the calls that then reach the backend."""
    target, launched = BACKENDS[backend], []
    forward = target.forward

    def noted(q, k, v, call, *rest, **optional):
        launched.append(call)
        return forward(q, k, v, call, *rest, **optional)

    def limit(**capacity):
        monkeypatch.setattr(target, "capacity", lambda call: Capacity(**capacity))
        monkeypatch.setattr(target, "forward", noted)
        dispatch.forget()
        return launched

    yield limit
    dispatch.forget()


@pytest.mark.parametrize("name", ["causal", "packed-causal", "padded", "alibi-packed", "mask-learned"])
def test_by_sequences(backend, build, limit, name):
    problem, launched = build(BY_NAME[name]), limit(sequences=1)
    problem.check(problem.run(backend=backend))
    assert [call.extent.batch for call in launched] == [1] * sum(
        map(all, zip(*problem.case.sides, strict=True))
    )


@pytest.mark.parametrize(("heads", "parts"), [(4, 2), (2, 4)], ids=["whole groups", "within a group"])
def test_by_heads(backend, build, limit, heads, parts):
    problem, launched = build(BY_NAME["gqa"]), limit(heads=heads)
    problem.check(problem.run(backend=backend))
    assert [(call.heads_q, call.heads_kv) for call in launched] == [(heads, 1)] * parts


def test_by_elements_in_a_compiled_call(backend, build, limit):
    problem, launched = build(BY_NAME["packed-causal"]), limit(elements=60_000)
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    problem.check(problem.run(compiled, backend=backend))
    assert len(launched) > 1


def test_each_part_keeps_its_own_dropout_for_backward(backend, build, limit):
    """The output is linear in the values, so dv . v is dout . out only under forward's mask."""
    problem = build(BY_NAME["full"], dropout_p=0.5)
    limit(sequences=1)
    out = attn.attention(*problem.inputs, dropout_p=0.5, backend=backend)
    (dv,) = torch.autograd.grad(out, problem.v, out.detach())
    torch.testing.assert_close(
        (dv.float() * problem.v).sum((1, 2, 3)), out.float().square().sum((1, 2, 3)), rtol=0.02, atol=0
    )
