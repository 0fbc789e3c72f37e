"""FlexAttention's real operators on a CPU. tests/qa/witness/flex has its compiled kernels on a GPU."""

import pytest
import torch
from torch._higher_order_ops import flex_attention as forward
from torch._higher_order_ops import flex_attention_backward as backward
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attn_qa.witness import compiled
from qa.witness.verify.watching import Watched, job, random

DOCUMENTS, TABLE = torch.arange(48) // 20, torch.linspace(-2, 2, 4 * 96).view(4, 96)
EAGER = torch._C.DispatchKey.CompositeExplicitAutograd
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def in_document(batch, head, query, key):
    return (DOCUMENTS[query] == DOCUMENTS[key]) & (query > key)  # Some rows see no key.


def capped_with_bias(score, batch, head, query, key):
    return 2 * torch.tanh(score / 2) + TABLE[head][query - key + 48] * (batch + 1)


@pytest.fixture
def watch(monkeypatch):
    def watched(operator, spoil=None, **options):
        kernel = Watched("flex", f"torch:{operator.name()}", operator.py_kernels[EAGER], spoil, **options)
        monkeypatch.setitem(operator.py_kernels, EAGER, kernel)
        monkeypatch.setattr(operator, "_dispatch_cache", {})
        return kernel

    return watched


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_functions_are_applied_with_what_they_capture(watch, monkeypatch, dtype):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    kernels = watch(forward), watch(backward)
    q, k, v, dout = random((2, 4, 48, 16), (2, 2, 48, 16), (2, 2, 48, 16), (2, 4, 48, 16), dtype=dtype)
    inputs, mask = (
        [x.requires_grad_() for x in (q, k, v)],
        create_block_mask(in_document, 2, 4, 48, 48, "cpu"),
    )
    for factor in (1, 1.1):
        kernels[0].spoil = kernels[1].spoil = lambda result, factor=factor: result[0].mul_(factor)
        out, lse = flex_attention(*inputs, capped_with_bias, mask, enable_gqa=True, return_lse=True)
        torch.autograd.grad((out, lse), inputs, (dout, dout[..., 0].float()))
    assert [kernel.statuses for kernel in kernels] == [["verified", "wrong"]] * 2
    assert kernels[0].kind == f"{str(dtype).removeprefix('torch.')}, mask_mod, score_mod"


def test_a_block_mask_with_no_function_is_the_mask_of_a_compiled_call():
    q, k, v = random(*[(1, 1, 32, 16)] * 3)
    blocks = BlockMask.from_kv_blocks(
        torch.tensor([[[1, 2]]]), torch.tensor([[[[1, 0], [0, 1]]]]), BLOCK_SIZE=16
    )
    seen = torch.tensor([[False, True], [True, True]]).repeat_interleave(16, 0).repeat_interleave(16, 1)
    identity = torch.fx.symbolic_trace(lambda score, batch, head, query, key: score)
    for mask, status in ((seen, "verified"), (None, "wrong")):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        kernel = Watched("flex", "torch:flex_attention", lambda *args, out=out, **kwargs: (out,))
        kernel(q, k, v, identity, blocks.as_tuple(), 0.25, {}, (), (), **{compiled.IS_COMPILED: True})
        assert kernel.verdict.status == status


def test_each_layers_mask_has_first_calls_of_its_own(watch):
    kernel, inputs = watch(forward, session=job(0)), random(*[(1, 1, 48, 16)] * 3)

    def blocks(documents):
        return create_block_mask(
            lambda b, h, query, key: documents[query] == documents[key], 1, 1, 48, 48, "cpu"
        )

    first, second = blocks(DOCUMENTS), blocks(DOCUMENTS % 2)
    for mask in [first] * 4 + [second]:
        flex_attention(*inputs, block_mask=mask)
    assert kernel.statuses[-2:] == ["repeat", "verified"]


def test_a_compiled_function_rounds_to_float32_as_its_kernel_does():
    def edge(query):
        return (torch.ops.prims.convert_element_type.default(query, torch.bfloat16) * 0.7).floor()

    traced = torch.fx.experimental.proxy_tensor.make_fx(edge)(torch.tensor(0))
    queries = torch.arange(400)
    assert torch.vmap(compiled.as_inductor_runs(traced))(queries).equal((queries.float() * 0.7).floor())
