"""Each test here but the last makes one mistake. test_mistakes.py rehearses them as an RTX 5090."""

import cudnn
import pytest
import torch
from flash_attn.cute import interface

import attn
from support import serving
from support.cases import BY_NAME
from support.target import DEVICE


def test_falls_back(request):
    serving.require_kernel(request.node, "fa4", BY_NAME["packed"])
    BY_NAME["packed"].build(DEVICE).run(backend="sdpa")


def test_is_declined():
    BY_NAME["packed"].build(DEVICE).run(backend="cudnn")


def test_expects_a_refusal_in_vain(monkeypatch):
    monkeypatch.setattr(serving, "expected_refusal", lambda *_, **__: "causal masks")
    serving.skip_if_refused("fa4", BY_NAME["causal"])


def test_asks_fa4_for_too_much():
    q = BY_NAME["full"].build(DEVICE).q
    out, lse, *_ = interface._flash_attn_fwd(q, q, q, return_lse=True)
    interface._flash_attn_bwd(q, q, q, out, out, lse, deterministic=True)


def test_asks_cudnn_for_too_much():
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, sm_version=120)
    q, k, v = (graph.tensor(dim=[1, 2, 64, 20], stride=[2560, 1280, 20, 1]) for _ in range(3))
    out, _ = graph.sdpa(q=q, k=k, v=v, generate_stats=False)
    out.set_output(True).set_dim([1, 2, 64, 20]).set_stride([2560, 1280, 20, 1])
    graph.validate()


def test_skips():
    pytest.skip("too slow")


def test_calls_forward_only():
    q = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    attn.attention(q, q, q, backend="fa4")
