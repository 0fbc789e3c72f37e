"""`attn-qa run --verify` around jobs on a real GPU: late faults, waiting, memory and CUDA graphs."""

import re

import pytest

PRELUDE = """\
import itertools, os, sys, torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
torch.backends.cuda.enable_cudnn_sdp(False)
torch.manual_seed(0)
library = torch.library.Library("aten", "IMPL")

def plant(spoil, operator="_scaled_dot_product_flash_attention"):
    right, calls = torch.library.get_kernel(f"aten::{operator}", "CUDA"), itertools.count(1)
    def faulty(keys, *args, **kwargs):
        result = right.call_boxed(keys, *args, **kwargs)
        spoil(result, next(calls))
        return result
    library.impl(operator, faulty, "CUDA", with_keyset=True)

def tensors(*shape, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype, device="cuda").requires_grad_() for _ in range(4)]

q, k, v, dout = tensors(2, 4, 256, 64)
"""


@pytest.fixture
def run(witnessed):
    def with_prelude(job, *options):
        lines = job.strip("\n").splitlines()
        indent = len(lines[0]) - len(lines[0].lstrip())
        script = PRELUDE + "\n".join(line[indent:] for line in lines)
        done, report = witnessed({"script.py": script}, *options)
        report["counts"] = report["kernels"][0]["verification"]
        return done, report

    return with_prelude


@pytest.mark.parametrize(
    ("ending", "last"), [("pass", 400), ("pass", 300), ("os._exit(0)", 300)], ids=["midway", "last", "_exit"]
)
def test_one_late_nan_is_named_by_its_call(run, ending, last, tmp_path):
    job = f"""
        spoil = lambda result, call: call == 300 and result[1][1, 2, 77, 5].fill_(torch.nan)
        plant(spoil, "_scaled_dot_product_flash_attention_backward")
        for step in range({last}):
            if step == 299:
                torch.cuda._sleep(10**9)
            if step == 350:
                torch.cuda.synchronize()
            torch.autograd.grad(sdpa(q, k, v), (q, k, v), dout)
        print("the job has ended", file=sys.stderr, flush=True)
        {ending}
    """
    done, report = run(job, "--budget", "0")
    (wrong,) = report["wrong_answers"]
    assert (done.returncode, wrong["direction"], wrong["first"]) == (1, "backward", "call 300")
    assert wrong["detail"].startswith(
        "dk: NaN or infinity from finite input, at (batch, row, head) (1, 77, 2)"
    )
    line = (tmp_path / "script.py").read_text().splitlines()[int(wrong["line"].rpartition(":")[2]) - 1]
    assert "torch.autograd.grad" in line
    assert report["counts"]["checks"]["finite"] == 2 * last
    assert ("in call 300" in done.stderr.partition("the job has ended")[0]) == (last == 400)


def test_nan_is_told_though_the_job_makes_no_further_call_and_is_killed(run):
    job = """
        import posix, time
        plant(lambda result, call: call == 9 and result[0][0, 0, 0].fill_(torch.nan))
        for _ in range(9):
            sdpa(q, k, v).sum().item()
        time.sleep(2)
        posix._exit(0)  # No handler runs, as under SIGKILL.
    """
    _, report = run(job, "--budget", "0")
    assert [each["first"] for each in report["wrong_answers"]] == ["call 9"]


def test_no_call_but_the_first_ones_waits_for_the_gpu_though_lengths_never_repeat(run):
    job = """
        from torch.nn.attention.varlen import varlen_attn
        offsets = [torch.tensor([0, 150, 300 + extra]).int().cuda() for extra in range(60)]
        x = tensors(400, 4, 64)[0]
        def step(extra):
            rows = x[: 300 + extra]
            varlen_attn(rows, rows, rows, offsets[extra], offsets[extra], 256, 256).sum().backward()
        for extra in range(40):
            step(extra)
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)
        asleep = torch.cuda.Event()
        asleep.record()
        for extra in range(40, 60):
            step(extra)
        assert not asleep.query()
    """
    done, report = run(job, "--budget", "0")
    assert (done.returncode, report["counts"]["checks"]["finite"]) == (0, 120), done.stderr


def test_an_overflowing_loss_scale_is_no_fault(run):
    job = """
        q, k, v, dout = tensors(2, 4, 256, 64, dtype=torch.float16)
        for scale in [1, 1, 1, 100, 3000, 12000, 1e6, 1] * 3:
            gradients = torch.autograd.grad(sdpa(q, k, v * 30, is_causal=True), (q, k, v), dout * scale)
    """
    done, report = run(job, "--budget", "0")
    assert done.returncode == 0, done.stderr
    assert set(report["counts"]["unverified"]) == {
        "NaN or infinity in the input",
        "gradients too large for their dtype",
    }


def test_save_faults_has_the_late_call_and_runs_it_again(run, tmp_path):
    job = """
        plant(lambda result, call: call == 50 and result[0][1, 2, 77, 5].fill_(torch.inf))
        outputs = [sdpa(q, k, v) for _ in range(60)]
        assert [int(out.isinf().sum()) for out in outputs].index(1) == 49
    """
    _, report = run(job, "--budget", "0", "--save-faults", "faults")
    (wrong,) = report["wrong_answers"]
    assert (wrong["first"], "the fault is gone" in wrong["detail"]) == ("call 50", True)
    assert list(tmp_path.glob("faults/*/repeat.py"))


def test_the_checks_hold_at_most_256_mib(run):
    job = """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        def peak(*given, **options):
            torch.cuda.reset_peak_memory_stats()
            torch.autograd.grad(sdpa(*given[:3], **options), given[:3], given[3])
            return torch.cuda.max_memory_allocated() / 2**20
        peak(q, k, v, dout)  # cuBLAS takes its workspace, as it has in any model.
        mask = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
        for shape, options in [
            ((1, 4, 32768, 128), {"is_causal": True}),
            ((256, 8, 128, 64), {}),
            ((1, 8, 4096, 256), {"attn_mask": mask}),
        ]:
            given = tensors(*shape)
            print(peak(*given, **options) - peak(*given, **options))
    """
    done, _ = run(job, "--budget", "0")
    added = list(map(float, done.stdout.split()))
    assert (done.returncode, len(added)) == (0, 3), done.stderr
    assert 0 < max(added) <= 256, added


def test_a_job_that_is_short_of_memory_does_not_fail(run):
    job = """
        sdpa(q, k, v)
        q, k, v, _ = tensors(1, 8, 8192, 64)
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + 24 * 2**20
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        for _ in range(5):
            sdpa(q, k, v)
    """
    done, report = run(job, "--verify")
    assert (done.returncode, report["counts"]["checks"]["finite"] >= 2) == (0, True), done.stderr


GRAPH = """
    factor = torch.ones((), device="cuda")
    plant(lambda result, call: result[0][1, 2, 64:128].mul_(factor))
    def step():
        x = q
        for _ in range(3):
            x = sdpa(x, k, v, is_causal=True) * 4
        return torch.autograd.grad(x, k, dout)[0]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager = step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    for replay in range(1, 41):
        factor.fill_({factor})
        graph.replay()
    print(torch.equal(result, eager))
"""


@pytest.mark.parametrize("options", [(), ("--verify",)], ids=str)
def test_replayed_calls_are_counted_and_give_the_same_bits(run, options):
    done, report = run(GRAPH.format(factor=1), *options)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert [each["calls"] for each in report["kernels"][0]["calls"]] == [123, 123]
    if options:
        assert report["counts"]["checks"]["finite"] == 246


def test_nan_in_one_replay_is_named(run):
    _, report = run(GRAPH.format(factor="torch.nan if replay == 29 else 1"), "--budget", "0")
    (wrong,) = report["wrong_answers"]
    assert re.fullmatch(r"call 4, in replay 29 of its CUDA graph", wrong["first"])


def test_wrong_rows_in_replays_are_found(run):
    done, report = run(GRAPH.format(factor=0).replace("range(1, 41)", "range(1, 200)"), "--budget", "100")
    assert done.returncode == 1
    assert any(
        "replay" in each["first"] and "out: error" in each["detail"] for each in report["wrong_answers"]
    )


def test_a_cache_that_is_too_large_to_copy_is_read_in_place(run):
    job = """
        plant(lambda result, call: call > 1 and result[0][1, 2].zero_())
        q, (k, v, *_) = tensors(2, 8, 1, 128)[0], tensors(2, 8, 32768, 128)
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            sdpa(q, k, v)
            with torch.cuda.graph(graph):
                out = sdpa(q, k, v).sum()
        graph.replay()
    """
    _, report = run(job, "--verify")
    assert [each["first"] for each in report["wrong_answers"]] == ["call 2, in replay 1 of its CUDA graph"]


def test_a_compiled_step_with_cuda_graphs_is_counted_and_passes(run):
    job = """
        @torch.compile(mode="reduce-overhead")
        def step(q, k, v):
            return sdpa(q * 2, k, v, is_causal=True).square().sum()
        for _ in range(10):
            torch.compiler.cudagraph_mark_step_begin()
            torch.autograd.grad(step(q, k, v), (q, k, v))
    """
    done, report = run(job, "--verify")
    assert done.returncode == 0, done.stderr
    assert [each["calls"] for each in report["kernels"][0]["calls"]] == [10, 10]


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_dropout_is_verified_in_part_and_draws_the_masks_that_it_would(run, kernel):
    job = f"""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        states = []
        with sdpa_kernel(SDPBackend.{kernel}):
            for size, shift in itertools.product((1, 5), (0, 2)):
                out = sdpa(q * size, k + shift, v + shift, dropout_p=0.125, is_causal=True)
                torch.autograd.grad(out, (q, k, v), dout)
                states.append(torch.cuda.default_generators[0].get_offset())
        assert len({{after - before for before, after in itertools.pairwise(states)}}) == 1
    """
    done, report = run(job, "--budget", "100")
    assert (done.returncode, report["counts"]["in_part"] >= 4) == (0, True), done.stderr
