"""The benchmark at a tiny size, and the ring's memory ceiling, for which it has the instruments."""

import importlib
import json
import sys
import time
from unittest import mock

import pytest
import torch

import attn
from attention.parallel.ranks import TESTS
from attn.execution import kernels
from attn.parallel import merge
from attn.spec.call import lse_shape

CEILING = 9  # times a rank's q, k and v
TINY = [
    "--device=cpu",
    "--tokens=32",
    "--heads=4",
    "--dim=8",
    "--batches=1",
    "--rounds=1",
    "--dense-rounds=1",
]


def load(name):
    with mock.patch.object(sys, "path", [str(TESTS.parent / "benchmarks"), *sys.path]):
        return importlib.import_module(name)


def benchmark(*arguments):
    program = load("cp_efficiency")
    return program.run(program.parse([*TINY, *arguments]))


def test_it_reports_every_strategy_and_replays_what_real_ranks_send(worlds, tmp_path, capsys):
    benchmark("--ranks=2", "--memory-ranks=2", f"--json={tmp_path}/figures.json")
    replayed = json.loads((tmp_path / "figures.json").read_text())
    real = worlds[2].run(benchmark, "--memory-ranks")[0]
    printed = capsys.readouterr().out
    assert (replayed["version"], real["posting"], len(real["batches"])) == (2, None, 4)
    for batch, its_real in zip(replayed["batches"], real["batches"], strict=True):
        assert sum(batch["lengths"]) == 64
        for strategy in ("documents", "ring", "all_gather", "all_to_all"):
            timed = batch[strategy]
            assert timed["efficiency"] == pytest.approx(timed["unsharded_ms"] / 2 / max(timed["rank_ms"]))
            assert timed["bytes"] == its_real[strategy]["bytes"]
            assert timed["messages"] == list(its_real[strategy]["messages"])
            (row,) = (line for line in printed.splitlines() if f"| {batch['kind']} | `{strategy}` |" in line)
            # On a CPU the host does all the work.
            assert f"% | {max(timed['rank_ms']):.2f} | {timed['unsharded_ms']:.2f} |" in row
    # One rank fetches all 32 of the other's keys and values, and that one half: twice, and their gradients.
    assert replayed["dense"]["bytes"] == 3 * (32 + 16) * 2 * 4 * 8 * 2
    assert replayed["batches"][-1]["documents"]["bytes"] == 0


def test_all_but_documents_can_be_left_out():
    result = benchmark("--ranks=2", "--memory-ranks", "--others", "--dense-rounds=0")
    assert result["batches"][0].keys() == {"kind", "lengths", "documents"}
    assert not result.keys() & {"dense", "ring_memory"}


def test_posting_is_charged_to_the_host():
    replay = load("cp_replay")
    peers, x = replay.Replay(0, 2, posting=replay.Posting(4000, 3000)), torch.zeros(1)
    start = time.perf_counter()
    peers.exchange([(1, x)], [(1, x)])()
    assert time.perf_counter() - start >= 0.01


def forward(backend, operands, call, offsets):
    return torch.empty_like(operands.q), torch.empty(lse_shape(operands.q)), None


def backward(backend, dout, operands, saved, call, offsets):
    """Allocates as FA3 does: its results, a float32 dq, and with grouped heads a float32 dk and dv."""
    tensors = operands[:3]
    sums = [torch.empty(x.shape) for x in tensors[: 1 if call.heads_q == call.heads_kv else 3]]
    gradients = tuple(map(torch.empty_like, tensors))
    del sums
    return gradients


def padded_backward(backend, dout, operands, saved, call, offsets):
    """On packed input the float32 sums also have a spare tile for each sequence."""
    spare = (128 * call.extent.batch, 128)
    padding = [torch.empty(x.shape[1], *spare) for x in operands[: 1 if call.heads_q == call.heads_kv else 3]]
    gradients = backward(backend, dout, operands, saved, call, offsets)
    del padding
    return gradients


def fold(folded, parts, shape, dtype):
    """Allocates as the fused merge does."""
    out = folded[0] if folded and dtype == torch.float32 else torch.empty(shape, dtype=dtype)
    return out, None if parts[0].lse is None else torch.empty(lse_shape(out))


@pytest.mark.parametrize("kv_heads", [8, 4, 1])
@pytest.mark.parametrize(
    ("packed", "window"), [(False, (None, 0)), (True, (None, 0)), (False, None), (True, (300, 200))], ids=str
)
def test_the_rings_peak_is_under_its_ceiling_at_any_number_of_ranks(monkeypatch, packed, window, kv_heads):
    """The kernels only allocate, so that the peak is the one that a GPU would have."""
    replay = load("cp_replay")
    monkeypatch.setattr(kernels, "forward", forward)
    monkeypatch.setattr(kernels, "backward", backward)
    monkeypatch.setattr(merge, "fold_in_torch", fold)
    rows = (64,) if packed else (1, 64)
    dout = torch.empty(*rows, 8, 128, dtype=torch.bfloat16)
    fused = torch.empty(*rows, 8 + 2 * kv_heads, 128, dtype=torch.bfloat16, requires_grad=True)
    inputs = fused.split([8, kv_heads, kv_heads], -2)  # the worst case: keys must be copied to be sent
    for rank, size in ((0, 8), (7, 8), (0, 24), (5, 24), (11, 24), (20, 24), (23, 24)):
        arguments = {"qkv_format": "thd", "seqlens_q": [16 * size, 48 * size]} if packed else {}
        cp = attn.ContextParallel(replay.Replay(rank, size))
        with replay.LiveBytes() as live:
            torch.autograd.grad(attn.attention(*inputs, window_size=window, cp=cp, **arguments), inputs, dout)
        assert 2 < live.peak / sum(x.nbytes for x in inputs) <= CEILING, f"rank {rank} of {size}"


@pytest.mark.parametrize(("documents", "heads", "causal"), [(64, 1, True), (256, 1, True), (512, 4, False)])
def test_the_ceiling_holds_for_many_short_documents(monkeypatch, documents, heads, causal):
    replay = load("cp_replay")
    monkeypatch.setattr(kernels, "forward", forward)
    monkeypatch.setattr(kernels, "backward", padded_backward)
    monkeypatch.setattr(merge, "fold_in_torch", fold)
    *inputs, dout = (
        torch.empty(8192, each, 128, dtype=torch.bfloat16, requires_grad=True)
        for each in (heads, 1, 1, heads)
    )
    arguments = {"qkv_format": "thd", "seqlens_q": [8 * 8192 // documents] * documents, "causal": causal}
    with replay.LiveBytes() as live:
        out = attn.attention(*inputs, cp=attn.ContextParallel(replay.Replay(3, 8)), **arguments)
        torch.autograd.grad(out, inputs, dout)
    assert 2 < live.peak / sum(x.nbytes for x in inputs) <= CEILING
