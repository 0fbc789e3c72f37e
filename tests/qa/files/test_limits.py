"""What would take all memory or never end is refused at once, with its limit."""

import json
import os
from pathlib import Path

import pytest
from ci_project import MATRIX, write_files

from attn_qa import files, results
from attn_qa.envs.lock.inputs import read_inputs
from attn_qa.model.job import JobKey

CALL = {"device": "cpu", "dtype": "float32", "layout": "dense", "heads": 1, "kv_heads": 1, "dim": 8}
CALL |= {"value_dim": 8, "batch": 1, "queries": [8], "keys": [8], "kernel": "flash", "forward": 1}
VERSIONS = [str(number) for number in range(10)]


@pytest.mark.parametrize(
    ("suite", "environment", "refusal"),
    [
        ({"shards": 10**8}, {}, "l0.shards: found 100,000,000 shards; the limit is 256"),
        ({"gpus": 10**12}, {}, "the limit is 1,024"),
        ({"timeout": 10**15}, {}, "the limit is 604,800"),
        ({"steps": [{}] * 2501}, {}, "the limit is 2,500"),
        ({}, {"vary": dict.fromkeys("abcdefgh", VERSIONS)}, "100,000,000 combinations; the limit is 256"),
        ({}, {"vary": {"a": VERSIONS}, "vary_except": [{"a": "1"}] * 101}, "the limit is 100"),
        ({"shards": 200}, {"vary": dict.fromkeys("ab", VERSIONS)}, "20,002 jobs in all"),
        ({"args": [["x" * 100_000]] * 200}, {}, "expands past 200,000 values"),
    ],
)
def test_a_matrix_that_multiplies_too_far_is_refused(ci, suite, environment, refusal):
    ci.matrix["suites"]["l0"] |= suite
    ci.matrix["environments"]["plain"] |= environment
    ci.save()
    ci.run("plan").failed(refusal)


@pytest.mark.parametrize(
    ("section", "records", "refusal"),
    [
        ("environments", {f"e{n}": MATRIX["environments"]["plain"] for n in range(500)}, "the limit is 500"),
        ("architectures", {"cpu": {"setup": ["x" * 100_000]}}, "the limit is 5,000,000"),
    ],
)
def test_what_a_matrix_repeats_is_limited_in_all(ci, section, records, refusal):
    ci.matrix[section] |= records
    ci.matrix["suites"]["l0"]["shards"] = 100
    ci.save()
    ci.run("plan").failed(refusal)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("results/l0.cpu.json", "gate results"),
        ("results/l0.cpu.json", "hardware"),
        ("calls.json", "compare calls.json"),
        ("envs/plain.txt", "table"),
        ("README.md", "table"),
        ("event.json", "gate results"),
    ],
)
def test_a_huge_file_is_refused(ci, monkeypatch, name, command):
    write_files(ci.root, {name: ""})
    os.truncate(name, 90 * files.MB)
    if name == "event.json":
        monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request")
        monkeypatch.setenv("GITHUB_EVENT_PATH", name)
    ci.run(*command.split()).failed(name, "the limit of 20 MB")


def test_a_folder_of_results_is_limited_and_a_fifo_in_it_is_not_waited_for(ci, monkeypatch):
    ci.result("l0", "cpu")
    os.mkfifo(ci.results / "pipe.json")
    ci.gate().failed("pipe.json: not a result")
    monkeypatch.setattr(results, "FOLDER_LIMIT", 100)
    ci.gate().failed("its results pass the limit")


@pytest.mark.parametrize(
    "changes",
    [{"batch": 10**12}, {"forward": 10**400}, {"keys": [10**12]}, {"batch": 10**7, "queries": [10**7]}],
)
def test_an_absurd_number_in_a_recording_is_refused(ci, changes):
    Path("calls.json").write_text(json.dumps({"version": 1, "calls": [CALL | changes]}))
    ci.run("compare", "calls.json").failed("calls.0", "past the limit of")


def test_a_result_of_very_many_failures_is_stored_within_the_limit(ci):
    failures = [{"test": f"test_{number}", "message": "x" * 20_000} for number in range(1100)]
    ci.result("l0", "cpu", status="failed", failures=failures, counts={"failed": 1100})
    assert results.read_folder(ci.results).results[JobKey("l0", "cpu")][0].counts.failed == 1100
    ci.gate().failed("1090 more failures")


def test_files_that_each_include_the_next_twice_are_read_once(tmp_path):
    write_files(tmp_path, {f"{n}.in": f"-r {n + 1}.in\n" * 2 for n in range(40)} | {"40.in": "torch"})
    assert read_inputs(tmp_path / "0.in").lines() == ["torch"]
