import pytest
import torch
from packed_attention.kernel import attend


def plain(q, k, v, lengths):
    outputs = []
    for one_q, one_k, one_v in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):
        scores = torch.einsum("qhd,khd->hqk", one_q, one_k) * q.shape[-1] ** -0.5
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(later, -torch.inf).softmax(-1), one_v))
    return torch.cat(outputs)


def output_and_gradients(function, tensors, lengths, dtype):
    *inputs, upstream = (x.detach().to(dtype) for x in tensors)
    out = function(*(x.requires_grad_() for x in inputs), lengths)
    return [x.double() for x in (out, *torch.autograd.grad(out, inputs, upstream))]


@pytest.mark.parametrize("lengths", [[256], [200, 31, 153]], ids=str)
def test_as_exact_as_plain_attention(lengths):
    torch.manual_seed(0)
    tensors = [torch.randn(sum(lengths), 4, 64, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    exact = output_and_gradients(plain, tensors, lengths, torch.float64)
    usual = output_and_gradients(plain, tensors, lengths, torch.bfloat16)
    ours = output_and_gradients(attend, tensors, lengths, torch.bfloat16)
    for name, truth, baseline, found in zip(("out", "dq", "dk", "dv"), exact, usual, ours, strict=True):
        assert (found - truth).abs().max() <= 2 * (baseline - truth).abs().max() + 1e-3, name
