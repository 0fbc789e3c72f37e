"""`attn-qa run` around whole jobs: what it says of late faults, and that the job behaves as without it."""

import re
import subprocess
import sys

LATE_NAN = """\
import itertools, sys, torch
calls = itertools.count(1)
def faulty(q, k, v, *args, **kwargs):
    scores = q @ k.mT / 4
    out = scores.softmax(-1) @ v
    return out * (torch.nan if next(calls) in (300, 310, 320) else 1), scores.logsumexp(-1)
library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_dot_product_flash_attention_for_cpu", faulty, "CPU")
for step in range(320):
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 16, 16))
print("the job has ended", file=sys.stderr)
"""


def test_late_nan_is_told_as_it_happens_and_in_one_paragraph_with_a_count(witnessed):
    done, report = witnessed({"script.py": LATE_NAN}, "--verify", "--seed", "7")
    during, after = done.stderr.split("the job has ended")
    assert re.search(r"wrong answer from flash forward at \S+script.py:10, in call 300: out: NaN", during)
    (wrong,), (kernel,) = report["wrong_answers"], report["kernels"]
    assert (done.returncode, wrong["first"], wrong["count"]) == (1, "call 300", 3)
    assert (after.count("wrong answer from"), "the fault is gone" in wrong["detail"]) == (1, True)
    checks = kernel["verification"]["checks"]
    assert 1 < checks["rows"] < checks["finite"] == 320
    assert "NaN and infinity in 100% of calls" in after
    assert re.search(r"the checks took [\d.]+ s of", after)
    assert report["checking"]["seed"] == 7


def test_the_exception_of_a_signals_handler_reaches_the_job_from_inside_a_check(witnessed):
    job = """
        import signal, sys, torch
        def out_of_time(*given):
            raise RuntimeError("out of time")
        signal.signal(signal.SIGALRM, out_of_time)
        q = torch.randn(1, 2, 16, 16)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        interrupt = lambda *args, **kwargs: signal.raise_signal(signal.SIGALRM)
        sys.modules["attn_qa_plugin.verify.examination"].judge = interrupt
        try:
            torch.nn.functional.scaled_dot_product_attention(q, q, q)
        except RuntimeError as error:
            print(error)
    """
    done, _ = witnessed({"script.py": job}, "--verify")
    assert (done.returncode, done.stdout) == (0, "out of time\n")


def test_running_out_of_memory_while_an_answer_is_read_is_no_wrong_answer(witnessed):
    job = """
        import sys, torch
        layer, x = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(1, 8, 16)
        with torch.no_grad():
            layer(x, x, x)
            reading = sys.modules["attn_qa_plugin.reading.multi_head"]
            reading._before_projection = lambda *given: torch.empty(2**50)
            layer(x, x, x)
    """
    done, report = witnessed({"script.py": job}, "--verify")
    unverified = report["kernels"][0]["verification"]["unverified"]
    assert (done.returncode, unverified) == (0, {"too little free memory": 1})


COMPILED_STEP = """
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
graphs = []
def backend(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes])
    return graph.forward
torch.manual_seed(0)
weight = torch.randn(16, 16, requires_grad=True)

@torch.compile(backend=backend)
def step(x):
    q = x @ weight
    loss = sdpa(q, q, q, is_causal=True).square().sum()
    loss.backward()
    return loss * 2

print([step(torch.randn(1, 2, 16, 16)).item() for _ in range(5)], weight.grad.sum().item(), graphs)
"""


def test_a_compiled_step_with_a_graph_break_has_the_graphs_and_bits_that_it_has_without_us(
    witnessed, tmp_path
):
    done, report = witnessed({"script.py": COMPILED_STEP}, "--verify", "--record", "calls.json")
    bare = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == (bare.stdout, 0), done.stderr
    assert [each["calls"] for each in report["kernels"][0]["calls"]] == [5, 5]


def test_calls_under_a_torch_func_transform_are_recorded(witnessed, tmp_path):
    job = """
        import json, torch
        attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q).sum()
        torch.func.grad(attend)(torch.randn(1, 2, 16, 16))
        torch.func.vmap(torch.func.grad(attend))(torch.randn(3, 1, 2, 24, 16))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.func.vmap(torch.func.grad(attend))(torch.randn(3, 1, 2, 32, 16))
    """
    done, report = witnessed({"script.py": job}, "--record", "calls.json")
    recording = (tmp_path / "calls.json").read_text()
    assert (done.returncode, len(report["recording"])) == (0, 1), done.stderr
    assert set(re.findall(r'"queries": ?\[(\d+)\]', recording)) == {"16", "24", "32"}


def test_a_left_padded_llama_under_a_mask_of_the_lowest_number_is_wrong(witnessed):
    job = """
        import torch, transformers
        torch.manual_seed(0)
        sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
        seen = torch.ones(16, 16).tril().bool() & (torch.arange(16) >= 5)
        tokens, mask = torch.randint(50, (1, 16)), ~seen * torch.finfo(torch.float32).min
        model(tokens, attention_mask=mask[None, None], labels=tokens).loss.backward()
    """
    done, report = witnessed({"script.py": job}, "--verify")
    assert (done.returncode, [each["direction"] for each in report["wrong_answers"]]) == (1, ["backward"])
