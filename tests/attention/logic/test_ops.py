import pytest
import torch

from attn import ops
from attn.backends.unfused import Unfused
from support.cases import BY_NAME


@pytest.mark.parametrize("offset", [0, 1])
def test_a_kernel_that_autograd_follows_gets_an_aligned_gradient(offset):
    addresses = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return q.clone()

        @staticmethod
        def backward(ctx, dout):
            addresses.append(dout.data_ptr())
            return dout

    class Followed(Unfused):
        def differentiates_itself(self, call):
            return True

        def forward(self, q, k, v, call, offsets):
            return Kernel.apply(q), None, None

    case = BY_NAME["causal"]
    q, k, v = case.build("cpu").inputs
    out, _ = ops.attend(Followed(), q, k, v, case.call("cpu", None), None)
    dout = torch.randn(offset + out.numel(), dtype=out.dtype)[offset:].view_as(out)
    assert torch.equal(*torch.autograd.grad(out, q, dout), dout)
    assert [(each % 16, each == dout.data_ptr()) for each in addresses] == [(0, offset == 0)]
