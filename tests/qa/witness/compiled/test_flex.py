"""`attn-qa run --verify` around a job that compiles FlexAttention. Backward needs a GPU."""

import json
import subprocess
import sys

from support.target import DEVICE

JOB = f"""
import hashlib, json, os, torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

class Own(CustomGraphPass):
    def __call__(self, graph): counters["own"]["passes"] += 1
    def uuid(self): return "own"

torch._inductor.config.post_grad_custom_post_pass = Own()
torch.manual_seed(0)
device, trains = {DEVICE.type!r}, {DEVICE.type == "cuda"}
q, k, v = (torch.randn(2, 2, 256, 32).to(device, torch.bfloat16).requires_grad_(trains) for _ in "qkv")
slopes, window = torch.tensor([0.01, 0.02], device=device), torch.tensor(100, device=device)
blocks = create_block_mask(lambda b, h, i, j: (i - j).abs() < window, None, None, 256, 256, device)

def attend(q, k, v):
    return flex_attention(q * 2, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), blocks)

step = torch.compile(lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False), fullgraph=True)
if "STALE" in os.environ:
    blocks.kv_num_blocks.sub_(1)
results = [step(q, k, v)]
if trains:
    results += torch.autograd.grad(results[0], (q, k, v), q.detach())
bits = hashlib.sha256(str([x.tolist() for x in results]).encode()).hexdigest()
loaded = counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]
print(json.dumps([bits, counters["stats"]["unique_graphs"], counters["own"]["passes"] > 0, loaded > 0]))
"""


def test_the_job_keeps_its_graphs_bits_pass_and_cache_and_stale_blocks_are_found(
    witnessed, tmp_path, monkeypatch
):
    def bare():
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    done, report = witnessed({"script.py": JOB}, "--verify", "--expect", "flex")
    assert (done.returncode, report["problems"]) == (0, []), done.stderr
    assert {call["direction"] for call in report["kernels"][0]["calls"]} == (
        {"forward", "backward"} if DEVICE.type == "cuda" else {"forward"}
    )
    # The watched run left no graph in the cache, and the next one takes none from the bare run.
    assert bare() == json.loads(done.stdout)
    monkeypatch.setenv("STALE", "1")
    done, report = witnessed({}, "--verify")
    assert done.returncode == 1
    assert {wrong["kernel"] for wrong in report["wrong_answers"]} == {"flex"}


SAVING = """
import os, torch
from torch.nn.attention.flex_attention import flex_attention
inputs = [torch.randn(1, 2, 128, 16) for _ in "qkv"]
if os.path.exists("program"):
    torch._inductor.CompiledArtifact.load(path="program", format="binary")(*inputs)
else:
    def save(graph, examples):
        program = torch._inductor.standalone_compile(graph, examples, dynamic_shapes="from_tracing_context")
        program.save(path="program", format="binary")
        return program
    torch.compile(lambda *qkv: (flex_attention(*qkv),), backend=save, fullgraph=True)(*inputs)
"""


def test_a_program_can_still_be_saved_and_is_noticed_when_it_is_loaded(witnessed):
    for _ in ("saves", "loads"):
        _, report = witnessed({"script.py": SAVING}, "--forbid", "flex")
        assert report["problems"] == [
            "flex is forbidden, and it ran inside torch.compile, where it cannot be watched"
        ]


def test_it_is_seen_without_inductors_passes(witnessed):
    job = (
        SAVING.partition("if os")[0]
        + "torch.compile(flex_attention, options={'use_post_grad_passes': False})(*inputs)"
    )
    done, _ = witnessed({"script.py": job}, "--verify", "--expect", "flex")
    assert done.returncode == 0, done.stderr
