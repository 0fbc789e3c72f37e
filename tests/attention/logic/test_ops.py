import pytest
import torch

from attn.backends.pytorch.unfused import Unfused
from attn.execution import kernels
from support.cases import Case

CASE = Case("one head", (16, 16), heads=(1, 1))


def arriving(dout, like_output):
    """What the backward of a kernel that autograd follows is given."""
    given = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return q.clone()

        @staticmethod
        def backward(ctx, dout):
            given.append(dout)
            return dout

    class Followed(Unfused):
        reads_gradient_like_output = like_output

        def differentiates_itself(self, call):
            return True

        def forward(self, q, k, v, call, offsets):
            return Kernel.apply(q), None, None

    q = torch.zeros(dout.shape, requires_grad=True)
    out, _ = kernels.attend(Followed(), q, q, q, CASE.call("cpu", None), None)
    assert torch.equal(*torch.autograd.grad(out, q, dout), dout)
    return given.pop()


@pytest.mark.parametrize("like_output", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_kernel_that_autograd_follows_gets_an_aligned_gradient(offset, like_output):
    dout = torch.randn(offset + 256)[offset:].view(2, 16, 1, 8)
    address = arriving(dout, like_output).data_ptr()
    assert (address % 16, address == dout.data_ptr()) == (0, offset == 0)


@pytest.mark.parametrize(
    ("strides", "copied"), [((128, 8, 1, 1), False), ((8, 16, 8, 1), True), ((0, 0, 0, 0), True)]
)
def test_a_gradient_gets_the_outputs_strides_and_is_copied_only_if_it_must_be(strides, copied):
    dout = torch.randn(256).as_strided((2, 16, 1, 8), strides)
    given = arriving(dout, like_output=True)
    assert (given.stride(), given.data_ptr() != dout.data_ptr()) == ((128, 8, 8, 1), copied)
