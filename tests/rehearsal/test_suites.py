"""Every GPU suite of matrix.yaml would pass on each GPU that it admits, as far as a CPU can tell."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from rehearsal.gpus import GPUS
from rehearsal.jobs import MATRIX, Job, jobs, rehearse

SUITES = {name: suite for name, suite in MATRIX.suites.items() if jobs(suite)}


@pytest.fixture(scope="module", autouse=True)
def _rehearsed_side_by_side(request):
    """Outcomes are cached, so the tests then find theirs ready."""
    chosen = [
        item.callspec.params["job"]
        for item in request.session.items
        if item.originalname == "test_would_pass"
    ]
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(rehearse, chosen))


@pytest.mark.parametrize("job", [job for suite in SUITES.values() for job in jobs(suite)], ids=str)
def test_would_pass(job):
    if objections := list(rehearse(job).objections(MATRIX, SUITES[job.suite])):
        pytest.fail("\n".join(objections), pytrace=False)


@pytest.mark.parametrize("name", SUITES)
def test_floors_are_within_a_twentieth_of_the_worst_rehearsal(name):
    suite, outcomes = SUITES[name], [rehearse(job) for job in jobs(SUITES[name])]
    passed = min(len(outcome.passed) for outcome in outcomes)
    assert suite.min_passed >= 0.95 * passed, f"set min_passed: {passed}"
    for kernel in MATRIX.witnessed_kernels(suite)[:1]:
        calling = min(len(outcome.calling(kernel)) for outcome in outcomes)
        assert suite.min_calling >= 0.95 * calling, f"set min_calling: {calling}"


def without_folders(tests):
    return {re.sub(r"^[\w/]*/", "", test) for test in tests}


def test_tests_call_the_kernels_that_they_called_on_real_gpus():
    compared = 0
    for file in sorted((MATRIX.root / "results").rglob("*.json")):
        result = json.loads(file.read_text(encoding="utf-8"))
        if result["suite"] not in SUITES or result["status"] != "passed":
            continue
        job = Job(result["suite"], int(result["gpus"][0]["capability"].replace(".", "")))
        if job not in jobs(SUITES[job.suite]):
            continue
        # Tests come, go and move, and the real build may have been cut down.
        rehearsed, kernel = rehearse(job), result["generation"]
        real = {test for test, calls in result["calls_by_test"].items() if f"{kernel} forward" in calls}
        real = without_folders(real) & without_folders(rehearsed.passed)
        assert real <= without_folders(rehearsed.calling(kernel)), file.name
        compared += len(real)
    assert compared


def test_every_gpu_architecture_is_rehearsed():
    for name, architecture in MATRIX.architectures.items():
        assert any(architecture.accepts(gpu.capability) for gpu in GPUS.values()), f"add {name} to gpus.py"


def test_each_blackwell_has_one_architecture_and_only_datacenter_ones_are_b200():
    expected = {"10.0": "b200", "10.3": "b200", "10.1": "sm110", "11.0": "sm110"}
    for capability, name in (expected | {"12.0": "sm120", "12.1": "sm120"}).items():
        architectures = MATRIX.suites["l3_fa4"].architectures
        assert [each for each in architectures if MATRIX.architectures[each].accepts(capability)] == [name]
