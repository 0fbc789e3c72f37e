"""A suite that is not due has no result to show that no test was deleted, so its floors must rise."""

import copy

import pytest
import yaml
from ci_project import MATRIX

from attn_qa.gate import repeats
from attn_qa.matrix import loads


def matrix(**fields):
    data = copy.deepcopy(MATRIX)
    data["environments"]["second"] = {"generation": "none"}
    data["suites"]["l0"] |= {"min_passed": 200} | fields
    return loads(yaml.safe_dump(data))


def steps(*tests):
    return {"tests": [], "steps": [{"tests": each.split()} for each in tests]}


@pytest.mark.parametrize(
    ("old", "new", "needed"),
    [
        ({}, {"steps": [{}, {}]}, 400),
        ({}, {"environment": ["plain", "second"]}, 400),
        ({}, steps("tests/cpu", "tests/cpu/test_a.py"), 400),
        ({}, steps("tests/cpu", "tests"), 400),
        ({"steps": [{}, {}]}, {"steps": [{}, {}, {}]}, 300),
        (steps("a", "b"), steps("a b", "b a"), 400),
        ({"tests": [], "command": ["./test"]}, {"tests": [], "command": ["./test"], "steps": [{}, {}]}, 400),
        ({}, {"steps": [{}, {}], "min_passed": 400}, None),
        ({"min_passed": 1}, {"steps": [{}, {}], "min_passed": 1}, None),
        ({}, steps("tests/cpu", "tests/other"), None),
        (steps("a b"), steps("a", "b"), None),
        (steps("tests/a", "tests/b"), steps("tests"), None),
        ({}, {"steps": [{}, {"tests": ["extra"], "args": ["tests"]}]}, 400),
        ({}, {"shards": 2}, None),
    ],
)
def test_floors_rise_with_the_number_of_times_that_a_test_runs(old, new, needed):
    found = list(repeats.losses(matrix(**old), matrix(**new), {}))
    assert [loss.rpartition("; ")[2] for loss in found] == [f"raise min_passed to {needed}"] * bool(needed)
