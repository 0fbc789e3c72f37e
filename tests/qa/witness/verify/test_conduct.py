"""How often calls are checked, what the user's program can notice, and what is saved."""

import os
import random as lot
import runpy
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, operator, random, verify

CPU_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def tensors(length=20):
    return random(*[(1, 1, length, 16)] * 3)


def test_no_generator_and_no_tensor_is_touched():
    kernel, inputs = operator(CPU_FLASH), tensors(200)
    before = torch.get_rng_state(), lot.getstate(), [x._version for x in inputs]
    out, _ = kernel(*inputs)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (lot.getstate(), [x._version for x in inputs]) == before[1:]
    assert all(map(torch.equal, (*inputs, out), (*tensors(200), kernel.function(*inputs)[0])))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_users_modes_do_not_reach_the_check(context):
    kernel, inputs = operator(CPU_FLASH), tensors()
    torch.set_default_dtype(torch.float16)
    torch.use_deterministic_algorithms(True)
    try:
        with context():
            kernel(*inputs)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert kernel.verdict == ("verified", "")


def test_the_check_is_hidden_from_dispatch_modes_and_stays_out_of_profiles():
    kernel, inputs = operator(CPU_FLASH), tensors()
    with torch.profiler.profile(acc_events=True):
        kernel(*inputs)
    with FlopCounterMode(display=False) as counter:
        kernel(*inputs)
    assert kernel.verdicts == [("unverified", "a profiler is recording"), ("verified", "")]
    assert torch.ops.aten.mm not in counter.get_flop_counts().get("Global", {})


def test_nothing_is_read_during_graph_capture_whichever_argument_comes_first(monkeypatch):
    kernel, (q, k, v) = Watched("fa4", "m:f", flash_like.fa4_forward), tensors()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    kernel(causal=True, q=q, k=k, v=v)
    assert kernel.verdict == ("unverified", "graph capture")


def test_transformed_tensors_are_not_read():
    kernel = operator("_scaled_dot_product_attention_math")
    torch.vmap(kernel)(*tensors())
    assert kernel.verdict == ("unverified", "a tensor subclass or transform")


LIBRARY = """
import os, torch

def fwd(q, k, v, softmax_scale=None):
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(*(x.transpose(1, 2) for x in (q, k, v)))
    if q.stride(1) == 96 and "MENDED" not in os.environ:
        out.detach()[-1, -1, -1] += 1
        lse[-1, 0, -1] += 1
    return out.detach().transpose(1, 2), lse if q.requires_grad else None
"""


def test_a_reproducer_fails_with_the_library_alone_and_passes_once_that_is_mended(tmp_path, monkeypatch):
    (tmp_path / "faulty_library.py").write_text(LIBRARY)
    function = runpy.run_path(tmp_path / "faulty_library.py")["fwd"]
    kernel = Watched("fa4", "faulty_library:fwd", function, save_to=str(tmp_path / "faults"))
    kernel(*random((2, 30, 3, 2, 16))[0].requires_grad_().unbind(2), softmax_scale=0.25)
    (script,) = tmp_path.glob("faults/*/repeat.py")
    assert kernel.verdict.detail.endswith(f"python {script}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()[-1]) == (1, "2 of 2 rows are wrong"), run.stderr
    assert "out[1, 29, 1]: error 4" in run.stdout
    assert "lse[1, 0, 29]: error 1" in run.stdout
    monkeypatch.setenv("MENDED", "1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(script)


def test_a_reproducer_of_an_operator_finds_its_rows_in_that_layout(tmp_path):
    q, k, v, dout = random(*[(2, 3, 20, 16)] * 4)
    out, lse = getattr(torch.ops.aten, CPU_FLASH)(q, k, v)
    kernel = operator(f"{CPU_FLASH}_backward", spoil=lambda result: result[1].neg_(), save_to=str(tmp_path))
    kernel(dout, q, k, v, out, lse, 0.0, False)
    with pytest.raises(SystemExit, match="0"):  # the real kernel is right
        runpy.run_path(next(tmp_path.glob("*/repeat.py")))


def test_nothing_is_saved_unasked_and_a_failed_save_still_reports_the_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for save_to in (None, "file/faults"):
        kernel = Watched("fa4", "m:f", flash_like.fa4_forward, lambda result: result[0].neg_(), save_to)
        kernel(*tensors())
        assert kernel.verdict.status == "wrong"
        assert ("no reproducer was saved" in kernel.verdict.detail) == bool(save_to)
    assert os.listdir() == ["file"]


def again_and_again(faulty_runs, spoil=lambda out, run: out[0, 3, 1].zero_()):
    """The verdict on a call whose kernel is wrong in these runs, from 0, and the job's output."""
    runs = iter(range(10))
    kernel = Watched("fa4", "m:f", flash_like.fa4_forward, reruns=True)
    kernel.spoil = lambda result: (run := next(runs)) in faulty_runs and spoil(result[0], run)
    return kernel(*random(*[(1, 20, 2, 16)] * 3))[0], kernel.verdict.detail


@pytest.mark.parametrize(
    ("faulty_runs", "said"),
    [((0, 1, 2, 3), "repeats bit for bit"), ((0, 2), "comes and goes (1 wrong)"), ((0,), "is gone")],
)
def test_a_wrong_call_is_run_again(faulty_runs, said):
    out, detail = again_and_again(faulty_runs)
    assert f"run 3 times more, the fault {said}" in detail
    assert not out[0, 3, 1].any()


def test_a_fault_that_repeats_in_other_bits_is_told_apart():
    _, detail = again_and_again(range(4), lambda out, run: out[0, 3, 1].fill_(run))
    assert "the fault repeats, in other bits" in detail


def test_running_again_changes_neither_the_callers_buffers_nor_the_generator():
    q, k, v, dout = random(*[(1, 20, 2, 16)] * 4)
    out, lse, *_ = flash_like.fa2_forward(q, k, v, None, None, 0.0, 0.25, False, -1, -1, 0.0, False, None)
    kernel = Watched("fa2", "flash_attn_2_cuda:bwd", flash_like.fa2_backward, reruns=True)
    kernel.spoil = lambda result: result[0].uniform_()
    found = []
    for call in (kernel, lambda *args: kernel.spoil(kernel.function(*args))):
        torch.manual_seed(0)
        gradients = [torch.empty_like(q) for _ in range(3)]
        call(dout, q, k, v, out, lse, *gradients, None, 0.0, 0.25, False, -1, -1, 0.0, False, None, None)
        found.append((*gradients, torch.get_rng_state()))
    assert "the fault repeats" in kernel.verdict.detail
    assert all(map(torch.equal, *found))


def test_a_job_that_is_short_of_memory_gets_smaller_blocks_and_then_no_check(monkeypatch):
    kernel, judge, asked = operator(CPU_FLASH), verify.examination.judge, []

    def within(most):
        def short_of_memory(*args, memory):
            asked.append(memory)
            if memory > most:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            return judge(*args, memory=memory)

        monkeypatch.setattr(verify.examination, "judge", short_of_memory)
        kernel(*tensors())
        return kernel.verdict

    assert within(2**24) == ("verified", "")
    assert within(0) == ("unverified", "too little free memory")
