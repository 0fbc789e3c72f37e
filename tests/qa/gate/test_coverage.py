import copy
import functools
import operator

import pytest
import yaml
from ci_project import MATRIX, attn_qa, commit_all, git

from attn_qa.gate.coverage import losses
from attn_qa.matrix import loads

BASE = copy.deepcopy(MATRIX)
BASE["environments"]["fa4_old"] = {"generation": "fa4"}
BASE["suites"]["l3"] |= {
    "environment": ["fa4", "fa4_old"],
    "context_parallel": True,
    "gpus": 2,
    "allowed_skips": ["no fp8"],
    "witness": ["cudnn"],
    "steps": [{}, {"variables": {"SPLITS": "2"}}],
}
BASE["levels"] = {"L3": {"fa4_with_cp": True}}
BASE["ci"]["checks"] = ["lint"]


def losses_after(field, value):
    head = copy.deepcopy(BASE)
    *parents, last = field.split(".")
    record = functools.reduce(operator.getitem, parents, head)
    if value is None:
        del record[last]
    else:
        record[last] = value
    return list(losses(loads(yaml.safe_dump(BASE)), loads(yaml.safe_dump(head))))


@pytest.mark.parametrize(
    ("field", "value", "loss"),
    [
        ("suites.l3", None, "l3: the suite is dropped"),
        ("suites.l3.architectures", ["h100"], "l3: the architecture b200 is dropped"),
        ("architectures.h100.runner", "none", "l3: the architecture h100 no longer has a runner"),
        ("architectures.h100.capability", ">=8.0", "l3: h100 changes from capability ==9.0 to >=8.0"),
        ("suites.l3.min_passed", None, "l3: min_passed falls from 3 to 1"),
        ("suites.l3.allowed_skips", ["no"], "l3: a new skip is allowed: no"),
        ("suites.l3.concessions", ["shared_gpu"], "l3: a new concession is permitted: shared_gpu"),
        ("concessions", ["image_torch"], "l0: a new concession is permitted: image_torch"),
        (
            "suites.l0.when",
            ["label", "merge_queue", "nightly", "manual"],
            "l0: it no longer runs on pull_request",
        ),
        ("levels.L0", {"when": ["pull_request"]}, "l0: it no longer runs on nightly"),
        ("suites.l3.environment", "fa4", "l3: the environment fa4_old is dropped"),
        ("environments.plain.generation", "fa2", "l0: its generation changes from none to fa2"),
        ("suites.l3.tests", ["tests/gpu/test_a.py"], "l3: tests/gpu no longer runs in fa4"),
        ("suites.l3.steps", None, "l3: its steps in fa4 fall from 2 to 1"),
        (
            "suites.l0.args",
            ["--ignore=tests/cpu/a"],
            "l0: pytest gets the new argument --ignore=tests/cpu/a in plain",
        ),
        (
            "suites.l0.variables",
            {"PYTEST_ADDOPTS": "--ignore=tests/cpu/a"},
            "l0: its variables change in plain: PYTEST_ADDOPTS",
        ),
        ("suites.l3.steps", [{}, {"variables": {"SPLITS": "1"}}], "l3: its variables change in fa4: SPLITS"),
        ("environments.fa4.variables", {"FAKE": "1"}, "l3: its variables change in fa4: FAKE"),
        ("suites.l3.witness", None, "l3: cudnn forward no longer has to be witnessed"),
        ("suites.l3.directions", None, "l3: fa4 backward no longer has to be witnessed"),
        ("suites.l3.context_parallel", None, "l3: it no longer tests context parallelism"),
        ("suites.l3.gpus", None, "l3: gpus falls from 2 to 1"),
        ("test_folders", [], "test_folders: tests is dropped, so its files need no suite"),
        ("ci.checks", None, "ci.checks: lint is dropped"),
    ],
)
def test_a_loss_is_named(field, value, loss):
    assert loss in losses_after(field, value)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("suites.new", MATRIX["suites"]["l0"]),
        ("suites.l3.min_passed", 4),
        ("suites.l3.allowed_skips", ["no fp8 in this build"]),
        ("suites.l3.tests", ["tests"]),
        ("suites.l3.when", ["pull_request", "merge_queue", "nightly", "manual"]),
        ("suites.l3.timeout", 60),
        ("suites.l3.steps", [{"variables": {"SPLITS": "4"}}, {"variables": {"SPLITS": "2"}}, {}]),
        ("architectures.b200.runner", ["self-hosted", "b200"]),
        ("architectures.h100.capability", "== 9.0"),
    ],
)
def test_a_gain_or_a_neutral_change_is_no_loss(field, value):
    assert losses_after(field, value) == []


def test_a_loss_fails_until_the_bases_label_approves_it(project):
    base = project.head
    del project.matrix["suites"]["l3"]
    project.matrix["ci"]["coverage_label"] = "typo"
    project.commit()
    project.result("l0", "cpu")
    project.gate("--base", base, "--label", "typo").failed("the suite is dropped", "label coverage-approved")
    project.gate("--base", base, "--label", "coverage-approved").succeeded("the suite is dropped")


def test_a_base_with_no_matrix_has_nothing_to_lose_and_any_other_doubt_fails(project):
    (project.root / "matrix.yaml").unlink()
    without = commit_all(project.root)
    (project.root / "matrix.yaml").write_text("version: 99\n")
    unreadable = commit_all(project.root)
    project.commit()
    project.result("l0", "cpu")
    project.gate("--base", without).succeeded()
    project.gate("--base", unreadable).failed("the base's matrix cannot be read")
    project.gate("--base", "f" * 40).failed("ffffffff")
    project.gate("--base", "").failed("is empty")


@pytest.mark.parametrize("folder", [".", "kernels"])
def test_renaming_the_matrix_does_not_hide_a_loss(project, capsys, folder):
    here = project.root / folder
    if folder != ".":
        here.mkdir()
        git(project.root, "mv", "matrix.yaml", "envs", folder)
    attn_qa(capsys, "workflow", "--matrix", here / "matrix.yaml").succeeded()
    base = commit_all(project.root)
    gate = functools.partial(attn_qa, capsys, "gate", project.results, "--base", base, "--matrix")
    assert "Coverage lost" not in gate(here / "matrix.yaml").text
    git(here, "mv", "matrix.yaml", "other.yaml")
    gate(here / "other.yaml").failed("Coverage lost", "was the matrix renamed?")
