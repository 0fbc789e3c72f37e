"""How often calls are checked, what the user's program can notice, and what is saved."""

import os
import random as lot
import runpy
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from witness.verify import flash_like
from witness.verify.watching import Watched, operator, random, verify

CPU_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def tensors(length=20):
    return random(*[(1, 1, length, 16)] * 3)


def test_the_first_calls_of_each_configuration_are_checked():
    kernel = operator(CPU_FLASH)
    for length, causal in [(20, False)] * 5 + [(21, False), (20, True), (20, False)]:
        kernel(*tensors(length), 0.0, causal)
    assert kernel.statuses == ["verified"] * 3 + ["repeat"] * 2 + ["verified"] * 2 + ["repeat"]


def test_each_test_has_its_own_first_calls(monkeypatch):
    kernel = operator(CPU_FLASH)
    for name in "aaaab":
        monkeypatch.setenv("PYTEST_CURRENT_TEST", name)
        kernel(*tensors())
    assert kernel.statuses[-2:] == ["repeat", "verified"]


def test_ever_new_lengths_cost_a_bounded_number_of_checks(monkeypatch):
    monkeypatch.setattr(verify.schedule, "_SHARE_OF_TIME", 0)
    monkeypatch.setattr(verify.schedule, "_FREE_SECONDS", 0)
    kernel = operator(CPU_FLASH)
    for length in [*range(64, 128), 300]:
        kernel(*tensors(length))
    assert kernel.statuses == ["verified"] * 9 + ["unverified"] * 55 + ["verified"]
    assert kernel.verdicts[20].detail == "too many different configurations"


def test_a_configuration_that_began_with_nan_is_tried_again():
    kernel, (q, k, v) = operator(CPU_FLASH), tensors()
    for value in [torch.nan] * 5 + [1.0] * 3:
        kernel(q, k, v * value)
    assert kernel.statuses == ["unverified"] * 7 + ["verified"]


def test_a_call_that_comes_during_a_check_says_so():
    kernel, inputs = operator(CPU_FLASH), tensors()
    function = kernel.function

    def overtaken(*args):
        kernel.function = function
        kernel(*args)
        return function(*args)

    kernel.function = lambda *args: 1 / 0
    with pytest.raises(ZeroDivisionError):
        kernel(*inputs)
    kernel.function = overtaken
    kernel(*inputs)
    assert kernel.verdicts == [("unverified", "an earlier check did not finish"), ("verified", "")]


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


def test_ever_new_numbers_of_sequences_are_bounded_too(monkeypatch):
    monkeypatch.setattr(verify.schedule, "_SHARE_OF_TIME", 0)
    monkeypatch.setattr(verify.schedule, "_FREE_SECONDS", 0)
    kernel, (q, k, v) = (
        Watched("fa4", "m:f", flash_like.fa4_forward),
        (x[0] for x in random(*[(1, 12, 1, 8)] * 3)),
    )
    for count in range(1, 13):
        offsets = torch.arange(count + 1)
        kernel(cu_seqlens_q=offsets, cu_seqlens_k=offsets, q=q, k=k, v=v)
    assert kernel.statuses == ["verified"] * 9 + ["unverified"] * 3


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


def test_a_kind_gets_its_check_though_the_allowance_went_on_calls_that_could_not_be_judged(monkeypatch):
    monkeypatch.setattr(verify.schedule, "_SHARE_OF_TIME", 0)
    monkeypatch.setattr(verify.schedule, "_FREE_SECONDS", 0)
    kernel = operator(CPU_FLASH)
    for length in range(64, 80):
        q, k, v = tensors(length)
        kernel(q, k, v * (torch.nan if length < 78 else 1))
    assert kernel.statuses == ["unverified"] * 14 + ["verified", "unverified"]
