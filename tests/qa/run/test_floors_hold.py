"""Floors are not met by running fewer tests more often, nor by calls in the other direction."""

import pytest
from ci_project import commit_all

from attn_qa.matrix import load

TESTS = """
import flash_attn_2_cuda as fa
@pytest.mark.parametrize("case", range({count}))
def test_it(case): {body}
"""
BOTH = {"environment": "fa2", "directions": ["forward", "backward"]}


@pytest.mark.parametrize(
    ("left", "step", "lost"),
    [
        (10, {"variables": {"AGAIN": 1}}, True),
        (10, {"command": ["sh", "-c", "pytest"], "tests": ["matrix.yaml"]}, True),
        (20, {"variables": {"AGAIN": 1}}, False),
    ],
)
def test_a_second_step_does_not_make_up_for_deleted_tests(project, left, step, lost):
    floors = {"environment": "fa2", "min_passed": 20, "min_calling": 20, "when": ["pull_request"]}
    project.tests(TESTS.format(count=20, body="fa.fwd()"))
    project.suite(**floors)
    base = commit_all(project.root)
    project.tests(TESTS.format(count=left, body="fa.fwd()"))
    project.suite(**floors, steps=[step, {}])
    commit_all(project.root)
    assert project.nox().passed().counts.passed == 2 * left  # As a floor has always been counted.
    gate = project.gate("--base", base)
    assert (gate.code, "10 passed, but min_passed is 20" in gate.output) == (lost, lost), gate.output


@pytest.mark.parametrize(("forward", "passes"), [(1, False), (10, True)])
def test_backward_calls_do_not_hide_that_forward_fell_back(project, forward, passes):
    project.tests(TESTS.format(count=20, body=f"fa.fwd() if case < {forward} else fa.bwd()"))
    project.suite(**BOTH, min_calling=20)
    run = project.nox()
    run.passed() if passes else run.ended("failed", "min_calling is 20")


def test_floors_are_written_for_each_direction_and_hold(project):
    project.tests(TESTS.format(count=20, body="fa.fwd(); case < 8 and fa.bwd()"))
    project.suite(**BOTH)
    project.nox().passed()
    assert project.wait(project.start("attn_qa", "floors")).code == 0
    suite = load(project.root / "matrix.yaml").suites["suite"]
    assert (suite.min_calling, suite.min_calling_forward, suite.min_calling_backward) == (20, 20, 8)
    project.tests(TESTS.format(count=20, body="fa.fwd(); case < 7 and fa.bwd()"))
    project.nox().ended("failed", "7 of 20 passing tests called FA2 backward, but min_calling_backward is 8")
