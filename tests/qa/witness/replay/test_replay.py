"""Recorded calls on PyTorch's CPU attention, and on stand-ins with each generation's parameters."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from attn_qa.compare import measure, workload
from attn_qa.compare.records import Settings
from attn_qa.compare.worker import Target
from attn_qa.model.recording import Call
from attn_qa.witness.replay import server
from support import public_functions

PLAIN = {"device": "cpu", "dtype": "bfloat16", "layout": "dense", "heads": 4, "kv_heads": 2, "dim": 32}
PLAIN |= {"value_dim": 32, "batch": 3, "queries": [40], "keys": [40]}
CACHE = {"layout": "cache", "queries": [1], "keys": [5, 48, 17], "cache_length": 48, "right": 0}
# A call, and those that serve it.
CALLS = {
    "causal": ({"right": 0, "scale": 0.5, "deterministic": True}, "none fa2 fa3 fa4"),
    "window": ({"left": 7, "right": 0, "keys": [50]}, "none fa2 fa3 fa4"),
    "open left": ({"right": 3, "dtype": "float16"}, "none fa2 fa3 fa4"),
    "packed": (
        {"layout": "packed", "queries": [30, 0, 9], "keys": [35, 0, 9], "right": 0},
        "none fa2 fa3 fa4",
    ),
    "cache": (CACHE, "none fa2 fa3 fa4"),
    "pages": (CACHE | {"page_size": 16}, "fa2 fa3 fa4"),
    "pages with packed queries": (CACHE | {"page_size": 16, "queries": [5, 1, 2]}, "fa2 fa3 fa4"),
    "softcap": ({"softcap": 1.5}, "fa2 fa3 fa4"),
    "alibi": ({"alibi": True, "right": 0}, "none fa2"),
    "chunk": ({"chunk": 16, "right": 0}, "none fa3"),
    "sinks": ({"sinks": True}, "fa4"),
    "bias": ({"bias": "bqk", "dtype": "float32"}, "none"),
    "top left": ({"right": 0, "top_left": True, "keys": [25]}, "none"),
}


@pytest.fixture
def replay(monkeypatch):
    monkeypatch.setattr(
        server, "load", lambda generation, hub: generation == "none" or public_functions.library(generation)
    )

    def run(generation, fields):
        replayer, call = server.Replayer(), Call(**PLAIN | fields)
        with torch.autograd.set_multithreading_enabled(True):  # Puts back what `start` changes.
            replayer.start("cpu")
            replayer.load(generation, None)
            return replayer.prepare(call.model_dump(), training=call.layout != "cache")

    return run


@pytest.mark.parametrize("name", CALLS)
def test_each_library_answers_rightly_or_says_what_it_lacks(replay, name):
    fields, serving = CALLS[name]
    for generation in ("none", "fa2", "fa3", "fa4"):
        outcome = replay(generation, fields)
        if generation in serving:
            assert outcome.get("errors", {}).keys() == {
                "out",
                *["dq", "dk", "dv"] * ("cache_length" not in fields),
            }, outcome
            assert all(0 < error < 0.02 for error in outcome["errors"].values())
            assert outcome["peak_bytes"] > 0
        else:
            assert outcome.keys() == {"not_served"}
            assert outcome["not_served"].startswith(("it ", "its ", "PyTorch has no"))


@pytest.mark.parametrize(
    ("spoil", "name"), [(lambda out: out * 1.1, "out"), (lambda out: 2 * out - out.detach(), "d")]
)
def test_a_wrong_answer_is_a_fault_and_is_not_timed(replay, monkeypatch, spoil, name):
    right = public_functions._attend
    monkeypatch.setattr(public_functions, "_attend", lambda *arguments: spoil(right(*arguments)))
    outcome = replay("fa3", {})
    assert outcome.pop("not_served").startswith(f"wrong answer: {name}")
    assert outcome == {"fault": True}


def test_dropout_is_timed_and_never_called_right(replay):
    outcome = replay("none", {"dropout": 0.5})
    assert (outcome["unchecked"], "errors" in outcome, outcome["kernel"]) == ("dropout", False, "math")


JOB = """
import os, torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from flash_attn.cute.interface import _flash_attn_fwd as fa4
q, k = torch.randn(2, 4, 24, 16, requires_grad=True), torch.randn(2, 2, 24, 16)
for _ in range(3):
    sdpa(q, k, k, is_causal=True, enable_gqa=True).sum().backward()
sdpa(q, q, q, torch.ones(2, 1, 24, 24, dtype=torch.bool))
sdpa(q, q, q, dropout_p=0.5).sum().backward()  # The math kernel, whose backward is never seen.
q, offsets = torch.randn(12, 2, 16), torch.tensor([0, 5, 12], dtype=torch.int32)
for middle in (5, 5, 3):
    offsets[1] = middle  # The same tensor, with other lengths.
    fa4(q, q, q, offsets, offsets, window_size_left=3, window_size_right=0)
fa4(q, q, q, offsets, offsets, score_mod=print)
if not os.fork():
    fa4(q, q, q, offsets, offsets, window_size_left=3, window_size_right=0)
    os._exit(0)
os.wait()
"""
FA4 = """
def _flash_attn_fwd(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size_left=None, window_size_right=None,
                    score_mod=None):
    return q, None
"""


def test_a_job_is_recorded_and_replayed_in_a_process_of_its_own(witnessed, tmp_path):
    done, _ = witnessed({"script.py": JOB, "flash_attn/cute/interface.py": FA4}, "--record", "calls.json")
    assert "9 forward and 4 backward calls, 5 distinct" in done.stderr
    written = json.loads((tmp_path / "calls.json").read_text())
    assert written["left_out"] == {"fa4: the argument score_mod": 1}
    common = {"device": "cpu", "dtype": "float32", "dim": 16, "value_dim": 16, "batch": 2}
    dense = common | {"kernel": "flash", "layout": "dense", "heads": 4, "queries": [24], "keys": [24]}
    packed = common | {"kernel": "fa4", "layout": "packed", "heads": 2, "kv_heads": 2, "left": 3, "right": 0}
    assert written["calls"] == [
        packed | {"queries": [3, 9], "keys": [3, 9], "forward": 2},
        packed | {"queries": [5, 7], "keys": [5, 7], "forward": 2},
        dense | {"kv_heads": 2, "right": 0, "forward": 3, "backward": 3},
        dense | {"kv_heads": 4, "bias": "bqk", "forward": 1},
        dense | {"kv_heads": 4, "dropout": 0.5, "kernel": "math", "forward": 1, "backward": 1},
    ]

    sample = workload.sample(workload.read(tmp_path / "calls.json"), 24)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ATTN_QA_RUN")}
    with measure.replayer(sample, Settings(), tmp_path) as replayer:
        (found,) = replayer.replay([Target("torch", Path(sys.executable), variables, "none")], rounds=2)
    timed = sorted((each.kernel, len(each.seconds)) for each in found.outcomes)
    assert timed == [*[("flash", 2)] * 4, ("math", 2)]
    assert all(0 < each.errors["out"] < 1e-5 for each in found.outcomes if each.kernel == "flash")
