"""Floors come from passing results, and change nothing else in the file."""

import pytest
from ci_project import CiProject, store

from attn_qa.adopt.floors import with_floors
from attn_qa.matrix import load, loads
from attn_qa.results import read_result

HEAD = """\
version: 1  # é 注意
architectures: {cpu: {}}
environments: {e: {generation: fa2}, plain: {generation: none}}
x-base: &base {level: L0, environment: e, architectures: [cpu], tests: [tests]}
"""


@pytest.fixture
def project(tmp_path, capsys):
    return CiProject(tmp_path / "project", capsys)


def counted(passed, calling):
    return {"counts": {"collected": passed, "passed": passed}, "calling": {"fa4": calling}}


def floors(project):
    suites = load(project.root / "matrix.yaml").suites
    return {name: (suite.min_passed, suite.min_calling) for name, suite in suites.items()}


def test_shards_add_up_and_the_least_architecture_counts(project):
    project.matrix["suites"]["l3"]["shards"] = 2
    project.save()
    project.result("l0", "cpu")
    for architecture, shard, counts in [
        *(("h100", "1/2", (20, 3)), ("h100", "2/2", (10, 4))),
        *(("b200", "1/2", (9, 5)), ("b200", "2/2", (9, 5))),
    ]:
        project.result("l3", architecture, shard=shard, **counted(*counts))
    project.run("floors", project.results).succeeded("l3: min_passed 3 -> 18, min_calling 1 -> 7")
    assert floors(project) == {"l0": (5, 1), "l3": (18, 7)}


def test_the_least_variant_counts(project):
    project.matrix["environments"]["plain"]["vary"] = {"torch": ["2.10.0", "2.11.0"]}
    project.save()
    results = [
        project.result("l3", "h100", **counted(passed, 1), folder=project.root / str(passed))
        for passed in (8, 6)
    ]
    project.results.mkdir()
    for path, version in zip(results, ["2.10.0", "2.11.0"], strict=True):
        changes = {"suite": "l0", "architecture": "cpu", "generation": "none", "variant": f"torch-{version}"}
        store(read_result(path).model_copy(update=changes), project.results)
    project.run("floors", project.results).succeeded("l0: min_passed 1 -> 6")


@pytest.mark.parametrize(
    ("shards", "changes", "cause"),
    [
        (1, {"status": "failed"}, "did not pass"),
        (1, {"status": "not run"}, "has no result"),
        (1, {"concessions": [{"kind": "extra_args", "detail": "-k a"}]}, "extra_args"),
        (1, {"generation": "fa3"}, "no longer its generation"),
        (2, {"shard": "1/2"}, "1 of its 2 shards"),
    ],
)
def test_a_run_that_is_no_whole_pass_sets_nothing(project, shards, changes, cause):
    project.matrix["suites"]["l3"]["shards"] = shards
    project.save()
    project.result("l3", "h100", **counted(9, 9), **changes)
    project.run("floors", project.results).failed(cause)
    assert floors(project)["l3"] == (3, 1)


def test_a_floor_is_lowered_only_on_request(project):
    project.result("l3", "h100", **counted(2, 1))
    project.run("floors", project.results).succeeded("stays 3 (counted 2", "l3 on b200 gave no result")
    project.run("floors", project.results, "--suite", "l3", "--lower").succeeded()
    assert floors(project)["l3"] == (2, 1)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "suites:\n  a:\n    <<: *base  # why\n\n# end\n",
            "suites:\n  a:\n    <<: *base  # why\n    min_passed: 7\n\n# end\n",
        ),
        ("suites:\n a:\n   <<: *base", "suites:\n a:\n   <<: *base\n   min_passed: 7"),
        ("suites: {a: {<<: *base, }}", "suites: {a: {<<: *base, min_passed: 7, }}"),
        ("suites:\n  a: *base  # why\n", "suites:\n  a: {<<: *base, min_passed: 7}  # why\n"),
        (
            "suites:\n  a:\n    <<: *base\n    args:\n    - |\n      x\nci: {}\n",
            "suites:\n  a:\n    <<: *base\n    args:\n    - |\n      x\n    min_passed: 7\nci: {}\n",
        ),
        (
            "suites:\n  a: {<<: *base, min_passed: &n 2}\n  b: {<<: *base, min_passed: *n}\n",
            "suites:\n  a: {<<: *base, min_passed: &n 7}\n  b: {<<: *base, min_passed: 2}\n",
        ),
        (
            "suites:\n  a: &a {<<: *base}\n  b: {<<: *a}\n",
            "suites:\n  a: &a {<<: *base, min_passed: 7}\n  b: {<<: *a, min_passed: 1}\n",
        ),
        ("x-s: &s {a: {<<: *base}}\nsuites: *s", "x-s: &s {a: {<<: *base, min_passed: 7}}\nsuites: *s"),
    ],
)
def test_comments_anchors_and_layout_stay(start, newline, before, after):
    before, after = ((start + HEAD + text).replace("\n", newline) for text in (before, after))
    assert with_floors(before, loads(before), {("a", "min_passed"): 7}) == after
