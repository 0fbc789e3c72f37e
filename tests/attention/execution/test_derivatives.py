"""Any derivative but the first, in reverse mode, raises. None is silently zero."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import attn
import attn.compat
from attn.parallel.peers import Peers


class Model(torch.nn.Module):
    def forward(self, q, k, sinks):
        return attn.attention(q, k, k, sinks=sinks)


class Exchanging(Peers):
    """One of two ranks that hold the same tensors."""

    size = 2

    def gather(self, x):
        return x.expand(2, *x.shape).clone()


def inputs():
    return torch.randn(1, 4, 2, 8), torch.randn(1, 4, 2, 8), torch.randn(2)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Model(), inputs()).module()


ROUTES = {
    "eager": Model(),
    "padded": lambda q, k, sinks: attn.attention(q, k, k, sinks=sinks, seqlens_q=[3], seqlens_kv=[3]),
    "learned mask": lambda q, k, sinks: attn.attention(q, k, k, attn_mask=sinks.repeat(2)),
    "lse": lambda q, k, sinks: attn.attention(q, k, k, sinks=sinks, return_lse=True, lse_grad=True)[1],
    "checkpointed": lambda *given: checkpoint(Model(), *given, use_reentrant=False),
    "all-to-all": lambda q, k, sinks: attn.attention(
        q, k, k, sinks=sinks, cp=attn.ContextParallel(Exchanging(), "all_to_all")
    ),
    "exported": None,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loss", [torch.sum, torch.linalg.vector_norm], ids=["linear", "curved"])
def test_a_gradient_penalty_raises(exported, route, loss):
    given = [x.requires_grad_() for x in inputs()]
    value = loss((ROUTES[route] or exported)(*given))
    plain = torch.autograd.grad(value, given, retain_graph=True)
    gradients = torch.autograd.grad(value, given, create_graph=True)
    torch.testing.assert_close(gradients, plain)
    for gradient in gradients:
        for x in given:
            with pytest.raises(RuntimeError, match="second derivative"):
                torch.autograd.grad(gradient.square().sum() + x.sum(), x, retain_graph=True)


def test_a_penalty_through_unshard_raises():
    x = torch.randn(1, 4, 2, requires_grad=True)
    loss = attn.ContextParallel(Exchanging()).unshard(x).square().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gradient.sum() + x.sum(), x)


@pytest.mark.parametrize("place", range(3))
def test_a_tangent_raises(exported, place):
    for function in (Model(), exported):
        given = list(inputs())
        with forward_ad.dual_level():
            given[place] = forward_ad.make_dual(given[place], torch.ones_like(given[place]))
            with pytest.raises(NotImplementedError, match="forward-mode"):
                function(*given)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, inputs(), inputs())


@pytest.mark.parametrize(
    "transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd, torch.func.jacrev]
)
def test_a_transform_raises(transform):
    def loss(q):
        q = q.view(1, -1, 1, 8)
        return attn.compat.flash_attn_func(q, q, q).sum()

    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(loss)(torch.randn(2, 16))


def test_a_call_with_no_tangent_runs_in_forward_mode():
    given = inputs()
    with forward_ad.dual_level():
        out = Model()(*given)
    assert torch.equal(out, Model()(*given))
