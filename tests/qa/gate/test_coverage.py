import copy
import functools
import operator
from pathlib import Path

import pytest
import yaml
from ci_project import MATRIX, PINS, attn_qa, commit_all, git

from attn_qa.gate.losses import losses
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
        ("architectures.h100.capability", ">=8.0", "h100 changes from capability ==9.0 to >=8.0"),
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
            "l0: its arguments in plain change from none to --ignore=tests/cpu/a",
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


def between(old, new, **top):
    """The losses when the suite l0 goes from one set of fields to another."""
    matrices = [copy.deepcopy(MATRIX) | top for _ in range(2)]
    for matrix, fields in zip(matrices, (old, new), strict=True):
        matrix["suites"]["l0"] |= fields
    return losses(*(loads(yaml.safe_dump(matrix)) for matrix in matrices))


def steps(*runs):
    return {"tests": [], "steps": [{"tests": [test], "args": args.split()} for test, args in runs]}


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        ({"args": ["--full"]}, {}, "its arguments in plain change from --full to none"),
        ({"args": ["-m", "a", "-k", "b"]}, {"args": ["-m", "b", "-k", "a"]}, "its arguments"),
        (steps(("t", "--dtype fp16"), ("t", "--dtype bf16")), steps(*[("t", "--dtype fp16")] * 2), "bf16"),
        (steps(("a", "--full"), ("b", "")), steps(("a", ""), ("b", "--full")), "from --full to none"),
        ({"tests": ["tests/check_sums.py"]}, {"tests": ["tests"]}, "check_sums.py no longer runs"),
        ({"tests": ["tests/build"]}, {"tests": ["tests"]}, "tests/build no longer runs"),
        ({}, {"command": ["true"]}, 'command changes from nothing to ["true"]'),
        ({"witness": ["cudnn", "flash"]}, {"witness": ["flash", "cudnn"]}, "now counts calls of flash"),
    ],
)
def test_each_test_must_still_run_as_it_did(old, new, loss):
    assert loss in "\n".join(between(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"tests": ["a", "b"], "args": ["-x"]}, steps(("b", "-x"), ("a", "-x"))),
        ({"tests": ["tests/test_a.py::test_b[1]"]}, {"tests": ["tests/test_a.py::test_b"]}),
        ({"tests": ["tests/test_a.py::test_b"]}, {"tests": ["tests"]}),
        ({"variables": {"A": "1"}}, {"steps": [{"variables": {"A": "1"}}]}),
    ],
)
def test_the_same_runs_written_another_way_are_no_loss(old, new):
    assert between(old, new) == []


def test_a_branch_is_not_blamed_for_what_its_base_gained_since(project):
    git(project.root, "branch", "topic")
    project.matrix["suites"]["l0"]["min_passed"] = 4
    project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b44"})
    project.commit()
    git(project.root, "switch", "--quiet", "topic")
    (project.root / "README.md").write_text("More words")
    project.head = commit_all(project.root)
    project.result("l0", "cpu")
    project.gate("--base", "main").succeeded()
    project.matrix = copy.deepcopy(MATRIX)
    project.matrix["suites"]["l3"]["min_passed"] = 2
    project.commit()
    assert "falls from 4" not in project.gate("--base", "main").failed("min_passed falls from 3 to 2")


def test_with_no_merge_base_the_tip_is_compared(project):
    git(project.root, "checkout", "--quiet", "--orphan", "cut-off")
    project.matrix["suites"]["l3"]["min_passed"] = 2
    project.commit()
    project.gate("--base", "main").failed("no merge base", "min_passed falls from 3 to 2")


def test_a_released_matrix_can_be_the_base():
    text = (Path(__file__).parents[1] / "released" / "v0_1" / "matrix.yaml").read_text()
    head = yaml.safe_load(text)
    head["suites"]["l3_fa3"] |= {"min_calling": 50, "verify": True, "shards": 2}
    old, new = loads(text), loads(yaml.safe_dump(head))
    assert losses(old, new) == []
    assert losses(new, old) == [
        "l3_fa3: min_calling falls from 50 to 1",
        "l3_fa3: verify changes from true to false",
    ]


def test_a_loss_fails_until_the_bases_label_approves_it(project):
    base = project.head
    del project.matrix["suites"]["l3"]
    project.matrix["ci"]["coverage_label"] = "typo"
    project.commit()
    project.result("l0", "cpu")
    project.gate("--base", base, "--label", "typo").failed(
        "but coverage was lost", "the suite is dropped", "label coverage-approved"
    )
    project.gate("--base", base, "--label", "coverage-approved").succeeded("the suite is dropped")


def test_a_base_with_no_matrix_has_nothing_to_lose_and_any_other_doubt_fails(project):
    (project.root / "matrix.yaml").unlink()
    without = commit_all(project.root)
    (project.root / "matrix.yaml").write_text("version: 99\n")
    unreadable = commit_all(project.root)
    project.commit()
    project.result("l0", "cpu")
    project.gate("--base", without).failed("it is new", "l3 on h100: missing")
    project.result("l3", "h100")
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


def test_nor_does_it_where_there_is_no_workflow(project, capsys):
    (project.root / "noxfile.py").write_text("import attn_qa\nattn_qa.register()\n")
    base = project.commit()
    git(project.root, "mv", "matrix.yaml", "other.yaml")
    renamed = project.root / "other.yaml"
    attn_qa(capsys, "gate", project.results, "--base", base, "--matrix", renamed).failed("matrix renamed?")
