import json

import pytest
from ci_project import attn_qa, commit_all
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_qa.results import read_result
from attn_qa.witness.shards import share

TESTS = """
import flash_attn_2_cuda as fa
@pytest.mark.parametrize("case", range(5))
def test_it(case): fa.fwd() if case else fa.bwd()
"""


def gate(project, capsys):
    return attn_qa(capsys, "gate", project.results, "--matrix", project.root / "matrix.yaml")


@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(st.dictionaries(st.text(max_size=3), st.none() | st.floats(0, 100), max_size=20), st.integers(1, 5))
def test_every_test_is_in_one_shard_whatever_the_order(tests, count):
    durations = {test: seconds for test, seconds in tests.items() if seconds is not None}
    orders = [list(tests), list(reversed(tests))]
    shards = [share(orders[number % 2], durations, number, count) for number in range(1, count + 1)]
    assert sorted(test for shard in shards for test in shard) == sorted(tests)


def test_shards_are_balanced_by_durations_and_meet_the_floors_together(project, capsys):
    project.tests(TESTS)
    project.write(
        ".test_durations", json.dumps({f"tests/test_it.py::test_it[{n}]": 1 if n else 9 for n in range(5)})
    )
    project.suite(
        environment="fa2", shards=2, min_passed=5, min_calling=5, directions=["forward", "backward"]
    )
    commit_all(project.root)
    project.nox().passed()
    first, second = (project.results / f"suite.cpu.{number}of2.json" for number in (1, 2))
    assert [read_result(path).counts.passed for path in (first, second)] == [1, 4]
    gate(project, capsys).succeeded()

    whole = json.loads(second.read_text())
    part = whole["parts"][0]
    for change, cause in [
        ({"tests": part["tests"][1:]}, "its shards ran 4 of the 5 tests collected"),
        ({"tests": [*part["tests"], "tests/test_it.py::test_it[0]"]}, "more than one shard ran"),
        ({"collection": "other"}, "did not collect the same tests"),
    ]:
        second.write_text(json.dumps(whole | {"parts": [part | change]}))
        gate(project, capsys).failed(cause)
    second.unlink()
    gate(project, capsys).failed("shard 2/2: missing")


def test_one_shard_runs_alone_and_all_of_them_must_reach_the_floor(project):
    project.tests("def test_it(): pass")
    project.suite(shards=2, min_passed=2)
    assert project.nox(ATTN_QA_SHARD="2/2").passed().counts.collected == 0
    assert [path.name for path in project.results.glob("*.json")] == ["suite.cpu.2of2.json"]
    run = project.nox()
    assert run.code != 0
    assert "over all its shards: 1 passed, but min_passed is 2" in run.output


@pytest.mark.parametrize(("groups", "code"), [([1, 2], 0), ([1], 1)])
def test_groups_of_pytest_split_must_add_up(project, capsys, groups, code):
    project.tests("def test_one(): pass\ndef test_two(): pass")
    project.suite(
        environment="plugins",
        steps=[{"args": ["--splits", 2, "--group", n]} for n in groups],
        allowed_skips=["deselected"],
    )
    commit_all(project.root)
    project.nox().passed()
    output = gate(project, capsys)
    assert (output.code, "split 2 ways, and only 1 ran" in output.text) == (code, bool(code))


def test_shards_do_not_let_one_environment_stand_for_another(project, capsys):
    project.tests("""
        import flash_attn_2_cuda as fa
        @pytest.mark.parametrize("case", range(2))
        def test_it(case): os.environ["ATTN_QA_ENVIRONMENT"] == "fa2" and fa.fwd()
    """)
    project.write("envs/idle.in", "pytest\nflash-attn")
    project.matrix["environments"]["idle"] = {"generation": "fa2"}
    project.suite(environment=["fa2", "idle"], shards=2)
    assert project.wait(project.start("attn_qa", "lock", "idle")).code == 0
    commit_all(project.root)
    run = project.nox()
    assert (run.code, "over all its shards: idle: no FA2 test ran" in run.output) == (1, True)
    gate(project, capsys).failed("idle: no FA2 test ran")
