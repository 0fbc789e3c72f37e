"""`attn-qa run --verify` around real torch: whatever was not verified is red."""

import re

JOB = """
import torch, mine, sageattention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
q = torch.randn(1, 2, 16, 16)
sdpa(q, q, q)
with torch.profiler.profile():
    sdpa(q, q, q)
    sdpa(q, q, q, is_causal=True)
sdpa(q[:, :, :4], q, q, dropout_p=0.1)
sdpa(*[q.half() * torch.nan] * 3)
mine.attend(q)
with torch.no_grad():
    torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()(q[0], torch.randn(16, 16))

def step(q):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, q, q) + mine.attend(q) + sageattention.sageattn(q)
with torch.inference_mode():
    torch.compile(step, backend="aot_eager", fullgraph=True)(q)
"""
LIBRARIES = {
    "mine.py": "def attend(q): return q * 0",
    "sageattention/__init__.py": "from .core import sageattn",
    "sageattention/core.py": "def sageattn(q): return q * 0",
}


def reasons(report):
    return {re.fullmatch(r"unverified: (.*)\. To accept that, .*", each)[1] for each in report["problems"]}


def test_every_way_past_the_verifier_is_named(witnessed):
    done, report = witnessed(LIBRARIES | {"script.py": JOB}, "--verify", "--expect", "mine:attend")
    assert done.returncode == 1
    report["problems"].remove("math was wrong in 1 of the calls that were checked")  # The layer's float mask.
    (math,) = (kernel for kernel in report["kernels"] if kernel["kernel"] == "math")
    assert (math["dtypes"], math["called_from"]) == (["float32"], ["script.py:10", "script.py:14"])
    assert "dropout" in " ".join(math["fallback_reasons"]).lower()
    assert reasons(report) == {
        "a profiler is recording, in flash forward (cpu, float32, causal)",
        "dropout, with too few rows or answers to judge, in math forward (cpu, float32, dropout)",
        "NaN or infinity in the input, in flash forward (cpu, float16)",
        "a kernel with unknown arguments, in mine:attend forward (cpu)",
        "no call was verified, in mine:attend",
        *(
            f"{name} ran inside torch.compile, where it cannot be watched"
            for name in ("math", "mine:attend", "SageAttention")
        ),
    }


def test_an_ordinary_job_passes_with_its_workers_and_the_dropout_that_was_accepted(witnessed):
    job = """
        import multiprocessing, time, torch, sageattention.core
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        q = torch.randn(1, 2, 16, 16, requires_grad=True)
        sdpa(q, q, q).sum().backward()
        sdpa(q, q, q, dropout_p=0.1)
        sageattention.core.sageattn(q)
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[0.5])
        worker.start()
        worker.join()
    """
    delegating = """
        import torch
        def sageattn(q): return torch.nn.functional.scaled_dot_product_attention(q, q, q)
    """
    files = {"script.py": job, "sageattention/core.py": delegating}
    done, report = witnessed(files, "--verify", "--allow-unverified", "dropout")
    assert (done.returncode, report["problems"], report["unwatched"]) == (0, [], [])


def test_a_check_that_fails_is_not_made_up_for_by_one_that_passed(witnessed):
    job = """
        import sys, torch
        q = torch.randn(1, 2, 16, 16)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        sys.modules["attn_qa_plugin.verify.examination"].judge = lambda *args, **kwargs: bytearray(2**62)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
    """
    done, report = witnessed({"script.py": job}, "--verify")
    assert (done.returncode, report["kernels"][0]["verification"]["verified"]) == (1, 1)
    assert reasons(report) == {"the check itself failed: MemoryError, in flash forward (cpu, float32)"}


def test_a_wrong_answer_in_a_test_that_is_expected_to_fail_must_be_accepted(witnessed):
    tests = """
        import pytest, torch
        q = torch.randn(1, 2, 16, 16)
        def test_right(): torch.nn.functional.scaled_dot_product_attention(q, q, q)
        @pytest.mark.xfail
        def test_known_fault():
            torch.ops.aten._scaled_dot_product_attention_math(q, q, q, q[0, 0] > 0)
            assert 0
    """
    files = {"test_it.py": tests, "script.py": "import pytest; raise SystemExit(pytest.main())"}
    assert reasons(witnessed(files, "--verify")[1]) == {
        "wrong in a test that is expected to fail, in math forward (cpu, float32, mask)"
    }
