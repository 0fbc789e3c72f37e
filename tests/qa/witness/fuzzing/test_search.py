"""Real searches on a CPU: of PyTorch's kernel, of attn, and of a stand-in with planted faults."""

import contextlib
import math
import os
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch

from attn_qa.fuzz import extremes, known, script
from attn_qa.fuzz.draw import Drawer
from attn_qa.fuzz.records import Fault, Finding, Row, Search
from attn_qa.fuzz.search import Plan
from attn_qa.fuzz.session import Request, Session
from attn_qa.fuzz.worker import Patience, Target, Worker
from attn_qa.matrix import loads
from attn_qa.model.kernel import BUILT_IN
from attn_qa.run import fuzzing, witnessing
from attn_qa.witness.families import SUBJECTS
from attn_qa.witness.fuzzing import kit, memory
from attn_qa.witness.fuzzing.case import Case

HERE = Path(__file__).parent
PATH = [str(HERE / "stand_in"), str(HERE.parents[2]), str(HERE.parents[3])]
SMALL = Case(queries=(8,), keys=(8,), poison=True)


def target(folder, planted=""):
    settings = {"kernels": witnessing.describe_kernels(BUILT_IN, ["attn"], pytorch=True, verify=False)}
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(PATH), "PLANTED": planted}
    variables = witnessing.through_path(folder, settings, variables)
    return Target(
        Path(sys.executable), witnessing.begin(folder, settings, variables), witnessing.PACKAGE, "cpu"
    )


def status_of(path):
    try:
        runpy.run_path(str(path))
    except SystemExit as end:
        return end.code
    return 0


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with contextlib.closing(Worker(target(tmp_path_factory.mktemp("run")), "fa3", Patience())) as each:
        yield each


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(PATH[0])
    yield __import__("flash_attn_interface")
    del sys.modules["flash_attn_interface"], sys.modules["flash_attn_3_cuda"]


def planted(worker, fault):
    return worker.run(SMALL.but(settings={"plant": repr(fault)}), math.inf)


def test_a_right_kernel_is_right_in_every_layout_and_in_parts_of_large_calls(worker):
    layouts, limits = set(), extremes.Limits(signed=2**17, grid=2**7, rows=32)
    for turn in range(33):
        drawer = Drawer(SUBJECTS["fa3"], "cpu", random.Random(turn))
        case = drawer.new()
        large = extremes.grown(case, drawer, turn, limits)
        for each in [case] if "far" in str(large.strides) or turn > 10 else [case, large]:
            outcome = worker.run(each, math.inf)
            assert outcome.status not in ("fault", "error"), (each, outcome)
            layouts |= {each.layout} if outcome.status == "right" else set()
    assert layouts == set(SUBJECTS["fa3"].takes)


def test_a_right_answer_from_another_kernel_does_not_count(worker):
    outcome = planted(worker, "fallback")
    assert (outcome.status, outcome.reason) == ("refused", "no forward call of it was witnessed")


def test_a_write_beside_an_input_is_a_fault_and_a_full_gpu_is_none(worker):
    assert planted(worker, "stray write").fault.symptom == "stray write"
    assert planted(worker, "exhaustion").status == "no room"


def test_a_hang_is_a_fault_and_the_next_case_runs(worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_patience", Patience(call=0.5, first_call=0))
        assert planted(worker, "hang").fault.symptom == "hang"
    assert worker.run(SMALL, math.inf).status == "right"


def test_a_fault_of_the_search_s_own_is_told_with_its_traceback(worker):
    outcome = worker.run(SMALL.but(values="unheard of"), math.inf)
    assert outcome.status == "error"
    assert "program.py" in outcome.reason


def test_planted_faults_are_found_told_apart_and_repeated_by_their_scripts(tmp_path, stand_in):
    faults = "cache unused crash batch race future"
    plain = Case(batch=2, heads=2, kv_heads=2, queries=(20,), keys=(20,))
    kinds = [{"backward": True}, {"layout": "cache", "spare": 3}, {"softcap": 15.0}, {"num_splits": 1}]
    kinds += [{"backward": True, "deterministic": True}, {"right": 0}]
    plan = Plan(seed=0, seconds=600, near=[plain.but(**kind) for kind in kinds], walks=14)
    session = Session(Request(["fa3"], target(tmp_path, faults), plan, 1, scripts=tmp_path / "faults"))
    session.run()
    (search,) = session.report().searches
    assert {each.fault.symptom: (each.known, each.differences) for each in search.findings} == {
        "wrong gradients": (None, ["dout's strides"]),
        "output not finite": ("fa3-unused-nan", []),
        "crash": (None, []),
        "bits depend on the batch": ("fa3-batch-variance", []),
        "bits differ between repeats": (None, []),
        "a later token changes an output": (None, []),
    }
    assert "crash with softcap" in [each.title for each in search.findings]
    assert len(search.findings) <= 9 < search.cases["fault"]
    for finding in search.findings:
        assert max(finding.case.get("keys", [1])) <= 8
        if finding.fault.symptom != "crash":
            stand_in.PLANTED[:] = faults.split()
            assert status_of(finding.script) == 1, finding.title
        stand_in.PLANTED.clear()
        assert status_of(finding.script) == 0, finding.title


@pytest.mark.parametrize("seed", range(40))
def test_a_script_s_own_reference_agrees_with_attn(seed, tmp_path):
    case = Drawer(SUBJECTS["attn"], "cpu", lot := random.Random(seed)).new()
    case = case.but(dtype="float64", settings={}, num_splits=None, values="", float32_mask=False, dropout=0.0)
    case = case.but(queries=tuple(n + 1 for n in case.queries), keys=tuple(n + 1 for n in case.keys))
    answer = lot.choice(["out", *["lse"] * case.lse, *["dq", "dk", "dv"] * case.backward])
    position = (case.keys if answer in ("dk", "dv") else case.queries)[0] - 1
    row = Row(answer=answer, sequence=0, position=position, head=case.kv_heads - 1, error=1e-3, bound=1e-3)
    fault = Fault(symptom="wrong", detail="", row=row)
    finding = Finding(fault=fault, traits=[], case=case.fields(), first_case={}, found_after=0)
    (tmp_path / "repeat.py").write_text(script.write(finding, Search(kernel="attn"), SUBJECTS["attn"], "cpu"))
    assert status_of(tmp_path / "repeat.py") == 0


def test_attn_passes_a_short_search(tmp_path):
    session = Session(Request(["attn"], target(tmp_path), Plan(seed=0, seconds=600, walks=3), 1))
    session.run()
    (search,) = session.report().searches
    assert search.problems == []
    assert search.cases["right"] > 70


def test_subnormal_gradients_that_two_backward_passes_rounded_are_no_fault(tmp_path):
    case = Case(dtype="float16", heads=2, kv_heads=2, keys=(1857,), values="raised scores", seed=715)
    with contextlib.closing(Worker(target(tmp_path), "attn", Patience())) as worker:
        outcome = worker.run(case.but(backward=True, lse=True, lse_grad=True), math.inf)
    assert outcome.status == "right", outcome


@pytest.mark.parametrize("backward_seed", [0, 1])
def test_a_backward_that_draws_another_dropout_mask_is_caught(backward_seed):
    def weights(q, k, seed):
        torch.manual_seed(seed)
        return torch.dropout(torch.einsum("bqhd,bkhd->bhqk", q, k).div(8).softmax(-1), 0.1, True)

    def run(q, k, v, dout):
        out = torch.einsum("bhqk,bkhd->bqhd", weights(q, k, 0), v)
        return {"out": out, "dv": torch.einsum("bhqk,bqhd->bkhd", weights(q, k, backward_seed), dout)}

    t = {name: torch.randn(2, 70, 2, 64) for name in ("q", "k", "v", "dout")}
    assert kit.drops_other_weights(run, t, 1) == bool(backward_seed)


def test_a_suite_fails_on_pytorch_s_faults_unless_it_allows_each_by_name(tmp_path, monkeypatch):
    near = [SMALL.but(queries=(40,), keys=(40,), mask="noise", mask_axes="qk", backward=True)]
    near.append(SMALL.but(right=0, scale=0.0))
    monkeypatch.setattr(fuzzing, "Plan", lambda seed, seconds: Plan(0, seconds, near, walks=4))
    monkeypatch.setattr(fuzzing, "default_workers", lambda: 1)
    matrix = loads("""
        version: 1
        architectures: {cpu: {}}
        environments: {env: {generation: none}}
        suites:
          search:
            {level: L0, environment: env, architectures: [cpu], fuzz: 600, witness: [flash],
             allowed_faults: [scale-not-positive]}
    """)
    suite = matrix.suites["search"]
    finished = fuzzing.search(
        matrix, suite, *suite.steps_in("env"), target(tmp_path), tmp_path / "s.log", False
    )
    assert finished.returncode == 1
    assert {line.rpartition("(")[2] for line in finished.output.splitlines()} == {"known as hidden-rows)"}
    assert "Known as scale-not-positive, and allowed" in (tmp_path / "s.log").read_text()
    assert status_of(min((tmp_path / "s.faults").glob("*hidden-rows.py"))) == 1


def test_an_extension_s_own_words_for_a_full_gpu_are_no_fault(monkeypatch):
    allocator = {"num_ooms": 0}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda: allocator)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**36))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share: None)

    def call(refusals):
        with memory.reserved(1, "cuda"):
            allocator["num_ooms"] += refusals
            raise RuntimeError("aoti_torch_aten_new_empty API call failed")

    with pytest.raises(RuntimeError):
        call(refusals=0)
    with pytest.raises(MemoryError):
        call(refusals=1)


def test_a_script_stays_red_when_a_huge_error_becomes_a_large_one(tmp_path):
    case = known.faults()["hidden-rows"].case
    row = Row(answer="dv", sequence=0, position=0, head=0, error=1e38, bound=0.5)
    fault = Fault(symptom="wrong gradients", detail="", row=row)
    finding = Finding(fault=fault, traits=[], case=case, first_case={}, found_after=0)
    (tmp_path / "repeat.py").write_text(
        script.write(finding, Search(kernel="flash"), SUBJECTS["flash"], "cpu")
    )
    assert status_of(tmp_path / "repeat.py") == 1
