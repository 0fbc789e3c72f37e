"""Additive masks whose numbers would swallow the scores, or the digits of the LSE."""

import dataclasses

import pytest
import torch

import attn
from attn.backends import BACKENDS
from attn.backends.base import Capacity
from attn.selection import dispatch
from support import reference
from support.cases import Case
from support.target import DEVICE

PLAIN = Case("large bias", (64, 64), mask="additive")
PADDED = 8  # the first tokens


def check(problem, mask, levels, function=None, **arguments):
    """`mask` is the problem's own plus `levels`, one number for each query. Softmax ignores those."""
    out, lse, *gradients = problem.run(function, attn_mask=mask, **arguments)
    problem.check((out, None, *gradients))
    assert_lse(lse, problem, levels)


def assert_lse(lse, problem, levels):
    spans, options = (problem.spans_q, problem.spans_kv), problem.case.meaning | problem.optional
    exact, plain = (
        reference.attend(*problem.inputs, problem.dout, dtype, *spans, **options).lse + levels
        for dtype in (torch.float64, problem.case.dtype)
    )
    for rows in (slice(PADDED), slice(PADDED, None)):  # each at its own scale
        reference.assert_close("lse", lse[..., rows], exact[..., rows], plain[..., rows], problem.case.dtype)


def levels_of(level, dtype):
    levels = torch.zeros(64, dtype=dtype, device=DEVICE)
    levels[:PADDED] = level
    return levels


def with_levels(problem, level):
    """The problem's mask with `level` added to its first rows, after a rounding that makes the sum exact."""
    mask = problem.optional["attn_mask"]
    levels = levels_of(level, mask.dtype)
    with torch.no_grad():
        mask.add_(levels[:, None]).sub_(levels[:, None])
    return mask + levels[:, None], levels


@pytest.mark.parametrize(
    ("dtype", "level"),
    [
        (torch.bfloat16, -1e9),
        (torch.float32, -1e9),
        (torch.float32, -1e4),
        (torch.float16, -1e4),
        (torch.bfloat16, -1e30),
    ],
    ids=str,
)
def test_left_padding_by_a_finite_number(backend, build, dtype, level):
    problem = build(dataclasses.replace(PLAIN, dtype=dtype))
    own = problem.optional["attn_mask"].zero_()
    own[:, :, PADDED:, :PADDED] = -torch.inf
    mask = torch.zeros(64, 64, dtype=dtype, device=DEVICE)
    mask[:PADDED] = mask[:, :PADDED] = level
    check(problem, mask, levels_of(level, dtype), backend=backend)


@pytest.mark.parametrize("mask_of", [{"causal": True}, {"window_size": (3, 0)}], ids=str)
def test_a_window_that_leaves_a_query_only_padding(backend, build, mask_of):
    problem = build(dataclasses.replace(PLAIN, **mask_of))
    problem.optional["attn_mask"].zero_()[:, :, PADDED:, :PADDED] = -torch.inf
    keys = levels_of(-1e9, torch.bfloat16)
    check(problem, keys, keys, backend=backend)


@pytest.mark.parametrize("level", [-1e9, -3e4, 1e6])
@pytest.mark.parametrize(
    "changes",
    [
        {"mask": "float32"},
        {"mask": "learned", "dtype": torch.float32, "mask_axes": "hqk"},
        {"alibi": "h", "causal": True},
        {"alibi": "h", "layout": "padded", "lengths_q": (62, 20)},
    ],
    ids=["float32", "learned", "alibi", "alibi and lengths"],
)
def test_a_number_that_a_whole_row_has_in_common(backend, build, changes, level):
    problem = build(dataclasses.replace(PLAIN, **changes))
    check(problem, *with_levels(problem, level), backend=backend)


@pytest.mark.parametrize("level", [-1e9, 1e9])
def test_a_sink_is_weighed_against_the_whole_bias(backend, build, level):
    problem = build(dataclasses.replace(PLAIN, sinks=True))
    problem.optional["attn_mask"] = problem.arguments["attn_mask"] = with_levels(problem, level)[0]
    out, lse, *gradients = problem.run(backend=backend)
    exact = reference.attend(*problem.inputs, problem.dout, torch.float64, **problem.optional)
    torch.testing.assert_close(lse.double(), exact.lse, rtol=1e-6, atol=1e-4)
    problem.optional["attn_mask"] = problem.optional["attn_mask"].clamp(-100, 100)  # the same to a sink
    problem.check((out, None, *gradients))


def test_compiled(backend, build):
    torch.compiler.reset()
    problem = build(PLAIN)
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    check(problem, *with_levels(problem, -1e9), compiled, backend=backend)


def test_a_stored_program_that_calls_the_plain_operator(backend, build):
    def stored(q, k, v, attn_mask, **_):
        options = (None, None, 0, 0, None, None, None, 0.0, 0.0, None, False, True, backend)
        return attn.library.forward(None, q, k, v, *options, None, None, None, None, attn_mask)[:2]

    problem = build(PLAIN)
    check(problem, *with_levels(problem, -1e9), stored)


def test_a_call_that_is_split(backend, build, monkeypatch, request):
    problem = build(PLAIN)
    monkeypatch.setattr(BACKENDS[backend], "capacity", lambda call: Capacity(sequences=1, heads=1))
    request.addfinalizer(dispatch.forget)
    check(problem, *with_levels(problem, -1e9), backend=backend)


def test_the_lses_gradient(backend, build):
    problem = build(dataclasses.replace(PLAIN, lengths_q=(64,), dtype=torch.float32))
    problem.optional["attn_mask"].nan_to_num_(neginf=-2)
    mask, _ = with_levels(problem, -1e9)
    _, lse = attn.attention(*problem.inputs, attn_mask=mask, return_lse=True, lse_grad=True, backend=backend)
    (dq,) = torch.autograd.grad(lse.sum(), problem.q)

    def through_reference(dtype):
        q, k, v = (x[0].to(dtype) for x in problem.inputs)
        lse = reference.attend_one(q, k, v, attn_mask=problem.optional["attn_mask"][0])[1]
        return torch.autograd.grad(lse.sum(), q)[0]

    reference.assert_close(
        "dq", dq[0], *map(through_reference, (torch.float64, torch.float32)), torch.float32
    )


def test_a_boolean_mask_hides_a_key_whatever_its_score(backend, build):
    problem = build(Case("high scores", (128, 128), mask="bool", mask_axes="bqk"))
    problem.optional["attn_mask"][..., 0] = False
    with torch.no_grad():
        problem.q[..., 0], problem.k[..., 0], problem.k[:, 0, :, 0] = 2, 0, 2**20
    problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "changes", [{"mask": "float32"}, {"mask": None, "alibi": "h"}], ids=["mask", "alibi"]
)
def test_autocast_leaves_a_float32_bias_its_digits(backend, build, changes, dtype):
    problem = build(dataclasses.replace(PLAIN, **changes, sinks=True))
    if "attn_mask" in problem.optional:
        with torch.no_grad():
            problem.optional["attn_mask"] += 50
            problem.optional["sinks"] += 50
    problem.q, problem.k, problem.v, problem.dout = (x.to(dtype) for x in (*problem.inputs, problem.dout))
    expected = problem.run(backend=backend)
    with torch.autocast(DEVICE.type, dtype):  # backward too
        found = attn.attention(
            *(x.float() for x in problem.inputs), **problem.arguments, return_lse=True, backend=backend
        )
        found = problem.result(*found)
    problem.check(found)
    torch.testing.assert_close(found, expected)


def test_autocast_takes_a_mask_of_the_other_16_bits(backend, build):
    problem = build(dataclasses.replace(PLAIN, mask="float32"))
    mask = problem.optional["attn_mask"].add_(50).half()
    problem.optional["attn_mask"] = mask.float()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        problem.check(problem.run(backend=backend, attn_mask=mask.clamp(min=torch.finfo(mask.dtype).min)))
