"""What a GPU kernel is given when a view's rows lie far apart. The `large` suites judge its results."""

from unittest.mock import Mock

import pytest
import torch

from attn.backends.base import Capacity
from attn.execution import kernels
from attn.spec.call import Call, Extent, Gpu
from attn.spec.operands import Operands

DIM, META = 128, torch.device("meta")


def view(rows, stride):
    return torch.empty_strided((1, rows, 1, DIM), (rows * stride, stride, DIM, 1), device=META)


@pytest.mark.parametrize("far", ["q", "k", "v", "dout"])
@pytest.mark.parametrize(
    ("rows", "stride", "is_copied"),
    [
        (128, 33_818_656, True),  # It ended the process in PyTorch's flash backward.
        (65, 2**25, True),
        (64, 2**25, False),
        (257, 2**23, True),
        (4096, 2**23 - 8, False),
        (1, 2**40, False),
    ],
)
def test_a_view_is_copied_if_a_step_of_one_tile_would_overflow(far, rows, stride, is_copied, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    backend = Mock(needs_aligned=True, **{"capacity.return_value": Capacity()})
    backend.backward.return_value = None, None, None
    call = Call(META, Gpu("H100", (9, 0)), torch.bfloat16, Extent.dense(1, rows, rows), 1, 1, DIM, DIM, 0.1)
    tensors = {name: view(rows, stride if name == far else DIM) for name in ("dout", "q", "k", "v")}
    dout, *inputs = tensors.values()
    operands, saved = Operands(*inputs), (view(rows, DIM), torch.empty(1, 1, rows, device=META), None)

    kernels.forward(backend, operands, call, None)
    kernels.backward(backend, dout, operands, saved, call, None)

    expected = [DIM if is_copied else x.stride(1) for x in tensors.values()]
    assert [x.stride(1) for x in backend.forward.call_args.args[:3]] == expected[1:]
    assert [x.stride(1) for x in backend.backward.call_args.args[:4]] == expected
    assert (kernels.bind(backend, operands, call) is None) == (is_copied and far != "dout")
