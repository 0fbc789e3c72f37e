"""Sizes at which kernels overflow an index or a grid. Some tests take 30 GB, so run them in one process.

The first and last sequences are judged, and those around the middle, where a split falls.
"""

import pytest
import torch

import attn
from support import reference, serving
from support.cases import Case
from support.target import BACKENDS, DEVICE

DIM = 128


@pytest.fixture(params=[name for name in BACKENDS if name != "math"])
def backend(request):
    for mark in serving.kernel_marks(request.param):
        request.node.add_marker(mark)
    yield request.param
    torch.cuda.empty_cache()


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, DIM, dtype=dtype, device=DEVICE)


def train(q, k, v, dout, **arguments):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attn.attention(*inputs, return_lse=True, **arguments)
    return reference.Result(out.detach(), lse, *torch.autograd.grad(out, inputs, dout))


def check_rows(result, tensors, **options):
    batch = len(tensors[0])
    rows = [0, batch // 2 - 1, batch // 2, batch - 2, batch - 1]
    sample = [None if x is None else x[rows] for x in result]
    reference.assert_matches(sample, *(x[rows] for x in tensors), **options)


@pytest.mark.parametrize("batch", [960, 1040], ids=["most that one launch takes", "over 2**31 elements"])
def test_many_elements(backend, batch):
    q = randn(batch, 2048, 8)
    tensors = q, randn(batch, 128, 8), randn(batch, 128, 8), q.roll(1, -1)
    check_rows(train(*tensors, backend=backend), tensors)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("batch", [65_535, 66_000])
def test_many_sequences(backend, batch, packed):
    tensors = [randn(batch, 4, 1) for _ in range(4)]
    if not packed:
        return check_rows(train(*tensors, causal=True, backend=backend), tensors, causal=True)
    serving.skip_if_refused(backend, Case("packed", layout="packed"))
    packing = {"qkv_format": "thd", "seqlens_q": [4] * batch}
    result = train(*(x.flatten(0, 1) for x in tensors), **packing, causal=True, backend=backend)
    rows = [x.unflatten(0, (batch, 4)) for x in result._replace(lse=result.lse.mT)]
    rows[1] = rows[1].mT
    return check_rows(rows, tensors, causal=True)


def test_many_heads(backend):
    tensors = [randn(1, 4, 66_000) for _ in range(4)]
    reference.assert_matches(train(*tensors, causal=True, backend=backend), *tensors, causal=True)


def test_one_sequence_of_over_2_to_the_31_elements(backend):
    """Rows are independent, so a gradient on the last few leaves those to account for all of dk and dv."""
    q, k, v, last = randn(1, 2**19 + 1024, 32), randn(1, 128, 32), randn(1, 128, 32), slice(-256, None)
    dout = torch.zeros_like(q)
    dout[:, last] = randn(1, 256, 32)
    out, lse, dq, dk, dv = train(q, k, v, dout, backend=backend)
    reference.assert_matches(
        (out[:, last], lse[..., last], dq[:, last], dk, dv), q[:, last], k, v, dout[:, last]
    )


def test_a_small_view_whose_strides_reach_past_2_to_the_31(backend):
    buffer = torch.empty(5, 2**19 + 1024, 8, DIM, dtype=torch.bfloat16, device=DEVICE)
    tensors = [buffer[:, start : start + 128].normal_() for start in range(0, 512, 128)]
    reference.assert_matches(train(*tensors, backend=backend), *tensors)


def test_a_small_view_whose_tiles_of_rows_lie_2_to_the_31_apart(backend):
    buffer = torch.empty(1, 129, 2**18, DIM, dtype=torch.bfloat16, device=DEVICE)
    tensors = [buffer[:, :, start : start + 2].normal_() for start in range(0, 8, 2)]
    reference.assert_matches(train(*tensors, backend=backend), *tensors)


def test_millions_of_keys(backend):
    """All but the last few score so low that they count for nothing."""
    q, k, v, dout = (randn(1, length, 1) for length in (128, 2**22 + 1024, 2**22 + 1024, 128))
    last = slice(-256, None)
    q[..., 0], k[:, :-256, :, 0] = 1, -1024
    out, lse, dq, dk, dv = train(q, k, v, dout, causal=True, backend=backend)
    result = out, lse, dq, dk[:, last], dv[:, last]
    reference.assert_matches(result, q, k[:, last], v[:, last], dout, causal=True)


def test_a_cache_of_over_2_to_the_31_elements(backend):
    serving.skip_if_refused(backend, Case("padded", layout="padded"), training=False)
    q, k = randn(260, 1, 32), randn(260, 8192, 8)
    lengths = torch.full((260,), 300, dtype=torch.int32, device=DEVICE)
    out = attn.attention(q, k, k, seqlens_kv=lengths, backend=backend)
    check_rows((out, None, None, None, None), (q, k[:, :300], k[:, :300], q))


def test_many_sequences_in_float32():
    """PyTorch's efficient kernel."""
    tensors = [randn(66_000, 4, 1, dtype=torch.float32) for _ in range(4)]
    check_rows(train(*tensors, backend="sdpa"), tensors)


@pytest.mark.parametrize("queries", [1, 3])
def test_nan_among_a_caches_unused_values_reaches_no_result(backend, queries):
    """Here because this suite judges attn's results alone, and not each kernel's own."""
    case = Case("cache", (queries,) * 4, (9000, 0, 129, 1280), "padded", (8, 2), (DIM, DIM), causal=True)
    serving.skip_if_refused(backend, case, training=False)
    problem = case.build(DEVICE).as_cache()
    problem.check(
        (*attn.attention(*problem.inputs, **problem.arguments, return_lse=True, backend=backend), *[None] * 3)
    )
