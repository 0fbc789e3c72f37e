"""Each file here runs in the environment of its name, which really holds that stack."""

import importlib.metadata
import os

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import attn
from attn.backends import BACKENDS
from attn.backends.flash import fa4_rules
from attn.selection import dispatch
from attn.spec.call import Gpu

os.environ.update(
    FLASH_ATTENTION_ARCH="sm_100",
    FLASH_ATTENTION_NUM_SMS="148",
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    CUTE_DSL_ARCH="sm_100a",
)


@pytest.fixture(autouse=True)
def _fresh_guard_on_the_right_stack(request, monkeypatch):
    assert tuple(map(importlib.metadata.version, fa4_rules.STACK)) == request.module.STACK
    monkeypatch.setitem(BACKENDS, "fa4", type(BACKENDS["fa4"])())
    dispatch.forget()


@pytest.fixture
def without_rules(monkeypatch):
    """As if the table did not know this stack yet, which is how every new break arrives."""
    monkeypatch.setattr(fa4_rules, "RULES", ())


@pytest.fixture
def qkv_on_b200(monkeypatch):
    """Fake tensors, on which FA4 compiles its kernel and launches nothing."""
    monkeypatch.setattr("attn.spec.call.gpu_of", lambda device: Gpu("NVIDIA B200", (10, 0)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("attn.torch_private.current_device", lambda: 0)
    monkeypatch.setattr("attn.torch_private.current_stream", lambda device: 0)
    with FakeTensorMode():
        yield [torch.empty(2, 256, 4, 64, dtype=torch.bfloat16, device="cuda:0") for _ in range(3)]


@pytest.fixture
def attend_on_cpu():
    """Checks that attention is still served, whatever state FA4 is in."""

    def check():
        v = torch.arange(3.0).view(1, 3, 1, 1).expand(1, 3, 1, 8)
        out = attn.attention(torch.zeros_like(v), v, v, causal=True)
        assert out[0, :, 0, 0].tolist() == pytest.approx([0, 0.5, 1])

    return check
