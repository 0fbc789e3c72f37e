"""The scan's own source, compiled for a CPU. tests/qa/witness/gpu runs it on a GPU."""

import ctypes
import inspect
import math
import random as lot
import subprocess
from pathlib import Path

import pytest
import torch

from attn_qa.witness.families import FAMILIES
from attn_qa.witness.reading.problem import read_answers
from attn_qa.witness.reading.reader import Reader
from attn_qa.witness.verify.scan import driver, snapshot
from attn_qa.witness.verify.scan.plan import Plan
from attn_qa.witness.verify.scan.scanner import Scanner
from qa.witness.verify.flash_like import fa4_backward, fa4_forward
from qa.witness.verify.test_flash import PACKED, dense, packed
from qa.witness.verify.watching import int32, random

NOT_FINITE_INPUT = ("unverified", "NaN or infinity in the input")


class Emulator:
    multiprocessors = 3

    def __init__(self, library):
        self.path, self._library, self._buffers, self.launches = library, ctypes.CDLL(library), [], []

    def launch(self, kernel, blocks, argument):
        self.launches.append((kernel, blocks, argument))
        assert getattr(self._library, f"launch_{kernel}")(blocks, argument) == len(argument)

    def zeros_on_device(self, size):
        self._buffers.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self._buffers[-1])

    zeros_on_host = zeros_on_device
    read = staticmethod(ctypes.string_at)


@pytest.fixture(scope="module")
def scanner(tmp_path_factory):
    library = tmp_path_factory.mktemp("scan") / "scan.so"
    source = Path(__file__).with_name("emulated.cpp")
    options = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-I", driver.SOURCE.parent]
    subprocess.run(["g++", *options, source, "-o", library], check=True)
    return Scanner(Emulator(library))


def planned(function, arguments, result):
    reader = Reader(FAMILIES["fa4"], "m:f", function)
    call = reader.bind((), arguments)
    problem = reader.read(call)
    return Plan(problem, read_answers(problem, result), call.names(), tuple(arguments.values()), result)


@pytest.fixture
def scan(scanner):
    def verdict(function, arguments, result, plan=None):
        plan, heard = plan or planned(function, arguments, result), []
        scanner.scan(plan, plan.tensors(tuple(arguments.values()), result), heard.append, 77)
        assert scanner.finish(0)
        assert {incident.run for incident in heard} <= {77}
        return plan.verdict(*heard) if heard else None

    return verdict


def named(q, k, v, *rest, **options):
    return {"q": q, "k": k, "v": v, **options}


def wrong(name, place):
    return "wrong", f"{name}: NaN or infinity from finite input, at (batch, row, head) {place}"


def test_it_compiles_for_hopper_and_blackwell():
    assert all(driver.compiled_for(each).startswith(b"\x7fELF") for each in [(9, 0), (10, 0)])


LAYOUTS = {
    "dense": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "rows first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "a slice, beside NaN": lambda x: torch.stack((x * math.nan, x), 2)[:, :, 1],
    "not aligned": lambda x: torch.cat((x[..., :1] * math.nan, x), -1)[..., 1:],
    "dim first": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_element_is_found_anywhere_and_the_largest_number_is_not(scan, layout, dtype):
    arguments, draw = named(*dense(70, 30, dtype)), lot.Random(f"{layout} {dtype}")
    right, lse, *_ = fa4_forward(**arguments)
    for value in (math.nan, math.inf, -math.inf, torch.finfo(dtype).max, torch.finfo(dtype).min):
        out, place = LAYOUTS[layout](right.clone()), tuple(map(draw.randrange, right.shape))
        out[place] = value
        expected = None if math.isfinite(value) else wrong("out", place[:3])
        assert scan(fa4_forward, arguments, (out, lse)) == expected


def test_an_lse_may_be_infinite_but_not_nan(scan):
    arguments = named(*dense(70, 30), causal=True)
    result = fa4_forward(**arguments)
    assert result[1].isinf().any()
    assert scan(fa4_forward, arguments, result) is None
    result[1][1, 2, 60] = math.nan
    assert scan(fa4_forward, arguments, result) == wrong("lse", (1, 60, 2))


@pytest.mark.parametrize("name", ["q", "k", "v", "learnable_sink"])
def test_nan_that_came_in_is_no_fault(scan, name):
    arguments = named(*dense(), learnable_sink=torch.zeros(4))
    arguments[name].view(-1)[-2] = math.nan
    assert scan(fa4_forward, arguments, fa4_forward(**arguments)) == NOT_FINITE_INPUT


def test_padding_is_told_by_each_calls_own_lengths(scan):
    arguments = named(*dense(), seqused_q=int32(100, 7), seqused_k=int32(150, 20))
    arguments["v"][1, 20:] = math.nan
    result = fa4_forward(**arguments)  # Its unwritten rows are NaN.
    plan = planned(fa4_forward, arguments, result)
    assert scan(fa4_forward, arguments, result, plan) is None
    longer = arguments | {"seqused_q": int32(100, 8)}
    assert scan(fa4_forward, longer, result, plan) == wrong("out", (1, 7, 0))
    assert scan(fa4_forward, longer | {"seqused_k": int32(150, 21)}, result, plan) == NOT_FINITE_INPUT


def test_packed_sides_are_not_mixed_up_though_they_were_one_tensor_at_first(scan):
    q, k, v, dout = (x[:120] for x in packed())
    offsets = PACKED["cu_seqlens_q"]

    def backward(**sides):
        out, lse, *_ = fa4_forward(q, k, v, **sides)
        arguments = named(q, k, v, out=out, dout=dout, lse=lse, **sides)
        return arguments, fa4_backward(**arguments)

    plan = planned(fa4_backward, *backward(cu_seqlens_q=offsets, cu_seqlens_k=offsets))
    arguments, result = backward(cu_seqlens_q=offsets, cu_seqlens_k=offsets // 2)
    assert scan(fa4_backward, arguments, result, plan) is None
    result[0][119, 3] = math.nan
    assert scan(fa4_backward, arguments, result, plan) == wrong("dq", (0, 119, 3))


@pytest.mark.parametrize(
    ("page", "row", "is_read"), [(3, 8, True), (3, 9, False), (1, 0, False), (6, 15, True)]
)
def test_only_the_used_rows_of_used_pages_excuse_nan(scan, page, row, is_read):
    tensors = random((2, 3, 4, 32), (7, 16, 2, 32), (7, 16, 2, 32))
    arguments = named(*tensors, page_table=int32([5, 0, 3], [6, 2, -1]), seqused_k=int32(41, 32))
    result = fa4_forward(**arguments)
    arguments["v"][page, row, 1, 5] = result[0][0, 0, 0, 0] = math.nan
    assert scan(fa4_forward, arguments, result) == (NOT_FINITE_INPUT if is_read else wrong("out", (0, 0, 0)))


@pytest.mark.parametrize(
    ("loss_scale", "value", "is_fault"),
    [(30000, math.nan, False), (30, math.inf, False), (1, math.nan, True), (1e-4, math.inf, True)],
)
def test_an_overflowing_loss_scale_is_no_fault(scan, loss_scale, value, is_fault):
    q, k, v, dout = dense(dtype=torch.float16)
    out, lse, *_ = fa4_forward(q, k, v)
    arguments = named(q, k, v, out=out, dout=dout.sign() * loss_scale, lse=lse)
    result = fa4_backward(**arguments)
    result[1][0, 0, 0, 0] = value
    expected = wrong("dk", (0, 0, 0)) if is_fault else ("unverified", "gradients too large for their dtype")
    assert scan(fa4_backward, arguments, result) == expected


def test_infinity_in_dq_is_a_fault_where_only_a_keys_sum_could_overflow(scan):
    q, k, v, dout = dense(dtype=torch.float16)
    out, lse, *_ = fa4_forward(q, k, v)
    arguments = named(q, k, v, out=out, dout=dout, lse=lse)
    result = fa4_backward(**arguments)
    result[0][0, 0, 0, 0] = math.inf
    assert scan(fa4_backward, arguments, result) == wrong("dq", (0, 0, 0))


def test_an_infinite_lse_is_a_fault_where_every_row_sees_a_key(scan):
    arguments = named(*dense(), causal=True)
    result = fa4_forward(**arguments)
    result[1][1, 2, 60] = math.inf
    assert scan(fa4_forward, arguments, result) == wrong("lse", (1, 60, 2))


def test_the_sinks_gradient_and_an_lse_that_its_reader_converts_are_searched(scan):
    q, k, v, dout = dense()
    out, lse, *_ = fa4_forward(q, k, v, learnable_sink=torch.zeros(4))
    arguments = named(q, k, v, out=out, dout=dout, lse=lse, learnable_sink=torch.zeros(4))
    result = fa4_backward(**arguments)
    result[3][2] = math.nan
    assert scan(fa4_backward, arguments, result) == ("wrong", "dsinks: NaN or infinity from finite input")
    arguments, reader = named(q, k, v), Reader(FAMILIES["fa4"], "m:f", fa4_forward)
    problem, lse[0, 0, 0] = reader.read(reader.bind((), arguments)), math.nan
    plan = Plan(problem, read_answers(problem, (out, lse * 2)), "qkv", (q, k, v), (out, lse))
    assert scan(fa4_forward, arguments, (out, lse), plan) == (
        "wrong",
        "lse: NaN or infinity from finite input",
    )


def test_nan_in_a_cache_whose_used_rows_the_gpu_cannot_tell_is_no_excuse(scan):
    def indexed(q, k, v, kv_batch_idx):
        return fa4_forward(q, k[kv_batch_idx], v[kv_batch_idx])

    arguments = named(*random((1, 3, 4, 32), (2, 16, 2, 32), (2, 16, 2, 32)), kv_batch_idx=int32(1))
    result = indexed(**arguments)
    arguments["k"][0] = result[0][0, 0, 0, 0] = math.nan
    assert scan(indexed, arguments, result) == ("unverified", "NaN or infinity in rows that may be padding")
    arguments["q"][0, 0] = math.nan
    assert scan(indexed, arguments, result) == NOT_FINITE_INPUT


def test_a_result_of_another_form_is_not_read_by_the_old_plan():
    arguments = named(*dense())
    out, lse, *_ = fa4_forward(**arguments)
    plan = planned(fa4_forward, arguments, (out, lse))
    for result in [(out[:1], lse), (out, None), (out.float(), lse), None]:
        assert plan.tensors(tuple(arguments.values()), result) is None


def test_a_job_hears_of_each_late_nan_by_its_own_line_and_number(scanner, witnessed):
    job = f"""
import ctypes, sys, threading, torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
{inspect.getsource(Emulator)}
q, library = torch.randn(1, 2, 8, 16), torch.library.Library("aten", "IMPL")
sdpa(q, q, q)
plugin = lambda name: sys.modules["attn_qa_plugin." + name]
emulated = plugin("verify.scan.scanner").Scanner(Emulator("{scanner.driver.path}"))
plugin("checking")._session.scanners[-1] = emulated
answers = iter([(q * (torch.nan if call in (7, 12, 17) else 1), q[..., 0].clone()) for call in range(2, 20)])
library.impl("_scaled_dot_product_flash_attention_for_cpu", lambda *args: next(answers), "CPU")
def deeper():
    sdpa(q, q, q)  # deeper
for _ in range(3):
    for _ in range(3):
        sdpa(q, q, q)  # loop
    sdpa(q, q, q)  # after
    deeper()
    thread = threading.Thread(target=sdpa, args=(q, q, q))
    (thread.start(), thread.join())  # thread
assert emulated.finish(0) and emulated.expected == 18
"""
    _, report = witnessed({"script.py": job}, "--budget", "0")
    lines = job.splitlines()
    found = {
        lines[int(each["line"].rpartition(":")[2]) - 1].rpartition("# ")[2]: each["first"]
        for each in report["wrong_answers"]
    }
    assert found == {"thread": "call 7", "deeper": "call 12", "after": "call 17"}


def test_a_flood_of_incidents_does_not_push_out_the_first(scanner):
    arguments = named(*dense(2, 2, batch=1))
    result, heard = fa4_forward(**arguments), []
    result[0].fill_(math.nan)
    plan = planned(fa4_forward, arguments, result)
    tensors = plan.tensors(tuple(arguments.values()), result)
    slot = scanner.capture(plan, tensors, heard.append, snapshot.NO_SPANS)
    for _ in range(1500):
        scanner.driver.launch(*scanner.driver.launches[-1])
    scanner.read_mail()
    scanner.release(slot)
    assert [incident.run for incident in heard[:3]] == [1, 2, 3]


@pytest.mark.parametrize("change", [None, "not armed", "overwritten", "reordered", "freed"])
def test_a_snapshot_has_the_call_as_it_was_or_knows_that_it_has_not(scanner, monkeypatch, change):
    monkeypatch.setattr(snapshot, "MOST_STAGED", 30_000)
    qkv, cache = random((2, 3, 3, 4, 32), (2, 2, 500, 2, 32))
    arguments = named(qkv[:, :, 1], *cache, seqused_k=int32(400, 9), causal=True)
    result = fa4_forward(**arguments)
    before, plan = (qkv[:, :, 1].clone(), result[0].clone()), planned(fa4_forward, arguments, result)
    kept = snapshot.Snapshot(((), arguments, result), torch.device("cpu"))
    slot = scanner.capture(plan, plan.tensors(tuple(arguments.values()), result), print, kept.spans)
    node, staging = scanner.driver.launches[-1], kept.new_staging()
    scanner.arm(slot, 0 if change == "not armed" else staging.data_ptr())
    scanner.driver.launch(*node)
    scanner.arm(slot, 0)
    for x in (qkv, result[0], arguments["seqused_k"]):  # Later nodes use their memory again.
        x.zero_()
    scanner.driver.launch(*node)
    if change == "overwritten":
        cache[1, 0, 77, 1, 5] += 1
    elif change == "reordered":
        cache.copy_(cache.flip(2))
    elif change == "freed":
        del cache, arguments
    restored = kept.restore(scanner, staging)
    if change:
        assert restored is None
        return
    _, given, (out, *_) = restored
    assert all(map(torch.equal, (given["q"], out, given["k"]), (*before, cache[0])))
    assert (given["seqused_k"].tolist(), given["causal"]) == ([400, 9], True)
