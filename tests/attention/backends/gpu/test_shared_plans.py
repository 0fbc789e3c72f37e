"""PyTorch keeps one cuDNN plan for calls whose gradients are laid out differently. attn must not share it."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attn
from attn.backends import BACKENDS
from attn.backends.cudnn import routes
from attn.selection import dispatch
from support import reference, serving
from support.target import DEVICE

BATCH, HEADS, LENGTH, DIM = 4, 8, 2048, 128


def with_no_plans(test):
    """PyTorch keeps its plans for each thread, and runs backward in one of its own unless told not to."""

    def run(*arguments, **options):
        with torch.autograd.set_multithreading_enabled(False):
            test(*arguments, **options)

    @functools.wraps(test)
    def in_a_new_thread(*arguments, **options):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run, *arguments, **options).result()

    return in_a_new_thread


def tensors(length=LENGTH):
    """q, k, v and dout as (batch, length, heads, dim). In memory, dout has its heads outside its tokens."""
    draw = functools.partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    inputs = [draw(BATCH, length, HEADS, DIM).requires_grad_() for _ in "qkv"]
    return *inputs, draw(BATCH, HEADS, length, DIM).transpose(1, 2)


def plain(q, k, v, dropout_p=0.0):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, dropout_p=dropout_p).transpose(
            1, 2
        )


def check_in_turn(first, backend):
    *inputs, dout = tensors()
    ours = functools.partial(attn.attention, backend=backend)
    # Plain calls keep to one layout, since they would spoil each other.
    turns = [(plain, dout), (ours, dout.contiguous()), (plain, dout), (ours, dout)]
    results = []
    for function, its_dout in turns[first == "attn" :]:
        out = function(*inputs)
        results.append((out, None, *torch.autograd.grad(out, inputs, its_dout)))
    for result in results:
        reference.assert_matches(result, *inputs, dout)


@pytest.mark.parametrize("first", ["plain", "attn"])
@with_no_plans
def test_attn_and_plain_cudnn_attention_do_not_spoil_each_other(backend, first, request):
    for mark in serving.kernel_marks(backend):
        request.node.add_marker(mark)
    check_in_turn(first, backend)


@pytest.fixture(params=["without the frontend", "in the frontend's graphs"])
def cudnn_route(request, monkeypatch):
    def forget():
        routes.route.cache_clear()
        dispatch.forget()

    if request.param == "without the frontend":
        monkeypatch.setattr("attn.backends.cudnn.backend.distribution_version", lambda name: None)
        monkeypatch.setitem(BACKENDS, "cudnn", type(BACKENDS["cudnn"])())
    else:
        monkeypatch.setattr(routes, "_TORCH_OP_IS_ALTERED", True)
    forget()
    yield
    forget()


@pytest.mark.usefixtures("cudnn_route")
@pytest.mark.parametrize("first", ["plain", "attn"])
@with_no_plans
def test_neither_of_cudnns_routes_shares_a_plan(first):
    check_in_turn(first, "cudnn")


@with_no_plans
def test_no_plan_is_shared_under_dropout():
    """The output is linear in v, so dv . v is dout . out under any mask."""
    *inputs, dout = tensors(256)
    for function in (plain, functools.partial(attn.attention, backend="cudnn"), plain):
        out = function(*inputs, dropout_p=0.25)
        (dv,) = torch.autograd.grad(out, inputs[2], torch.empty_like(dout).copy_(out.detach()))
        found, expected = (inputs[2].double() * dv).sum(), out.double().square().sum()
        assert abs(found / expected - 1) < torch.finfo(torch.bfloat16).eps
