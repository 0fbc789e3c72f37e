import functools

import pytest
from ci_project import PINS


@pytest.fixture
def record(project):
    return functools.partial(project.result, folder=project.root / "results")


def sections(project):
    project.run("hardware").succeeded()
    return (project.root / "docs" / "hardware.md").read_text().split("## Last passes")


def test_it_shows_the_last_pass_and_names_what_never_passed(project, record):
    record("l3", "h100", folder=project.root / "results" / "old", counts={"passed": 3})
    record("l3", "h100", minute=24 * 60, concessions=[{"kind": "image_torch", "detail": "torch 2.12"}])
    glance, passes = sections(project)
    assert "| b200 (B200 or newer)<br>CI has no such runner | 0 of 1 |  | `l3` |" in glance
    assert "| h100 (H100 or H200) | 1 of 1 | NVIDIA H100 |  |" in glance
    assert "### h100" in passes
    assert "b200" not in passes
    for fact in ("2026-03-02", project.head[:12], "NVIDIA H100", "5 passed", "image_torch"):
        assert fact in passes
    assert "torch 2.12" not in passes


def test_it_says_what_a_cut_down_build_lacked(project, record):
    record("l3", "h100", concessions=[{"kind": "cut_down_wheel", "detail": "flash-attn-4 lacks softcap"}])
    assert "| `flash-attn-4 lacks softcap` | l3 on h100 |" in sections(project)[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"status": "failed"},
        {"status": "not run", "gpus": []},
        {"gpus": [{"name": "NVIDIA A100", "capability": "8.0"}]},
        {"generation": "fa2"},
        {"concessions": [{"kind": "extra_args", "detail": "-k one"}]},
        {"concessions": [{"kind": "unlocked", "detail": "canary"}]},
    ],
)
def test_what_was_not_the_suite_passing_there_does_not_count(project, record, changes):
    record("l3", "h100", **changes)
    assert "| h100 (H100 or H200) | 0 of 1 |  | `l3`" in sections(project)[0]


def test_a_later_failure_is_not_hidden(project, record):
    record("l3", "h100")
    record("l3", "h100", minute=1, status="failed", folder=project.root / "results" / "later")
    assert "a later run: failed" in sections(project)[1]


def test_a_new_commit_leaves_it_current_and_a_new_result_or_lock_does_not(project, record):
    record("l3", "h100")
    sections(project)
    project.matrix["suites"]["l3"]["timeout"] = 60
    project.commit()
    project.run("hardware", "--check").succeeded()
    project.lock("fa4", PINS["fa4"] | {"torch": "2.12.0"})
    record("l0", "cpu")
    project.run("hardware", "--check").failed("its lock has changed since", "+| `l0`")


def test_an_unreadable_result_is_an_error(project, record):
    record("l3", "h100").write_text("{")
    project.run("hardware").failed("l3.h100.json: not a result")


def test_a_variant_has_passed_only_when_all_its_shards_have_on_one_commit(project, record):
    *others, last = project.divide()
    for changes in others:
        record("l3", "h100", calling={"fa4": 4}, **changes)
    for spoiled in ({"commit": "f" * 40}, {"status": "failed"}, {"parts": others[0]["parts"]}):
        record("l3", "h100", **last | spoiled)
        glance, passes = sections(project)
        assert "| h100 (H100 or H200) | 1 of 2 | NVIDIA H100 | `l3 (torch-2.11.0)`" in glance
        assert "| `l3`<br>torch-2.10.0<br>shard 2/2 |" in passes
    assert "4 of 5 called FA4" in passes
    record("l3", "h100", **last)
    project.lock("fa4.torch-2.11.0", PINS["fa4"] | {"einops": "0.8"})
    glance, passes = sections(project)
    assert "| h100 (H100 or H200) | 2 of 2 | NVIDIA H100 |  |" in glance
    rows = [row for row in passes.splitlines() if row.startswith("| `l3`")]
    assert ["its lock has changed" in row for row in rows] == [False, False, True, True]


def test_a_pass_from_before_the_suite_was_sharded_stays(project, record):
    record("l3", "h100")
    project.matrix["suites"]["l3"]["shards"] = 4
    project.save()
    assert "| `l3` | 2026-03-01" in sections(project)[1]
