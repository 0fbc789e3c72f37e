"""The operators behind compiled and exported calls."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import attn
from attn import library
from attn.backends import BACKENDS


def test_each_backward_runs_on_its_own_forwards_backend(monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    q, outs = torch.randn(1, 5, 2, 8, requires_grad=True), {}
    for name in ("math", "sdpa"):
        monkeypatch.setenv("ATTN_BACKENDS", name)
        monkeypatch.setattr(BACKENDS[name], "backward", Mock(wraps=BACKENDS[name].backward))
        outs[name] = compiled(q, q, q)
    monkeypatch.setenv("ATTN_BACKENDS", "fa2")
    for done, name in enumerate(outs, 1):
        outs[name].sum().backward()
        assert BACKENDS[name].backward.call_count == 1
        assert sum(BACKENDS[each].backward.call_count for each in outs) == done


def test_backward_finds_its_backend_and_its_dropout_in_forwards_results_alone(monkeypatch):
    q, v = torch.randn(1, 6, 2, 8), torch.randn(1, 6, 2, 8, requires_grad=True)
    out, *_ = library.forward(
        None, q, q, v, None, None, 0, 0, None, None, None, 0.5, 0.0, None, False, True, None
    )
    library._backends_that_ran.cache_clear()
    monkeypatch.setenv("ATTN_BACKENDS", "sdpa")
    (dv,) = torch.autograd.grad(out, v, out.detach())
    assert (dv * v).sum().item() == pytest.approx(out.square().sum().item(), rel=1e-5)


def test_an_exported_program_loads_in_a_fresh_process(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, lengths):
            return attn.attention(k, k, k, causal=True), attn.attention(q, k, k, seqlens_kv=lengths)

    inputs = torch.randn(2, 1, 2, 8), torch.randn(2, 5, 2, 8), torch.tensor([2, 5])
    torch.export.save(torch.export.export(Model(), inputs), tmp_path / "model.pt2")
    inputs[2][0] = 4
    torch.save((inputs, Model()(*inputs)), tmp_path / "data.pt")
    script = (
        "import sys, torch, attn.library\n"
        "inputs, expected = torch.load(sys.argv[1] + '/data.pt')\n"
        "model = torch.export.load(sys.argv[1] + '/model.pt2').module()\n"
        "torch.testing.assert_close(model(*inputs), expected)\n"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
