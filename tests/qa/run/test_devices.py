"""The verdict on calls that only real GPUs produce."""

from collections import Counter

import pytest

from attn_qa.matrix import loads
from attn_qa.model.result import Result
from attn_qa.process import Finished
from attn_qa.run.calls import Call, Calls
from attn_qa.run.evidence import Evidence
from attn_qa.run.hardware import Device, Placement
from attn_qa.run.outcomes import Outcomes
from attn_qa.run.report import tally
from attn_qa.run.verdict import Judge

MATRIX = loads("""
version: 1
architectures: {h100: {capability: "==9.0"}}
environments: {fa3: {generation: fa3}}
suites: {cp: {level: L3, environment: fa3, architectures: [h100], tests: [tests], context_parallel: true}}
""")
TWO_GPUS = tuple(Device(index, f"GPU-{index}", "H100", "9.0") for index in "01")
JUDGE = Judge(MATRIX, MATRIX.suites["cp"], Placement(MATRIX.architectures["h100"], devices=TWO_GPUS), False)


def passing_run(*seats):
    calls = Counter(Call("fa3", "forward", "test", rank, 2, *seat) for rank, seat in enumerate(seats))
    tests = Outcomes(status=0, **{kind: {"test"} for kind in ("collected", "started", "succeeded", "ended")})
    finished = Finished((), 0, "", 1, False)
    return Evidence("fa3", 1, "", finished, tests, [tests], Calls(calls, ran=set(calls)), used_gpu=True)


def reasons(run):
    result = Result.model_construct(architecture="h100", **tally(MATRIX, JUDGE.suite, [run]))
    return list(JUDGE.reasons([run], result))


@pytest.mark.parametrize("device", ["8.0", "cpu"])
def test_a_call_on_another_device_fails_the_suite(device):
    assert reasons(passing_run(("9.0", "a"), (device, "b"))) == [
        f"kernels ran on {device}, but h100 is ==9.0"
    ]


@pytest.mark.parametrize(("second", "shared"), [("a", True), ("b", False)])
def test_ranks_on_one_gpu_are_noticed_though_there_are_enough(second, shared):
    run = passing_run(("9.0", "a"), ("9.0", second))
    assert reasons(run) == []
    assert bool(JUDGE.shared_gpus([run])) == shared
