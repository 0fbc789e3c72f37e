"""What the gate's page says of each job, in the terminal and in the job summary."""

import pytest
from ci_project import H100, MATRIX


@pytest.fixture
def views(project, tmp_path):
    def gate():
        shown = project.gate("--event=label", "--summary", tmp_path / "summary.md").text
        return shown, (tmp_path / "summary.md").read_text()

    project.result("l0", "cpu")
    return gate


def test_it_counts_the_tests_that_called_the_kernel_and_names_the_others(project, views):
    others = [f"test_falls_back[{number}]" for number in range(199)]
    project.result("l3", "h100", counts={"passed": 200}, calling={"fa4": 1, "cudnn": 200}, not_calling=others)
    for view in views():
        for fact in ("1 of 200 called FA4", "without calling FA4 (199)", others[0], "and 179 more"):
            assert fact in view


def test_it_gives_flaky_tests_gpu_minutes_and_verification(project, views):
    checked = {"verified": 12, "repeats": 30, "wrong": 1, "unverified": {"dropout": 4}}
    project.result("l0", "cpu", timings={"total": 600}, counts={"passed": 5, "flaky": 1}, flaky=["test_luck"])
    project.result("l3", "h100", gpus=[H100] * 2, timings={"total": 90}, verification={"fa4": checked})
    shown, summary = views()
    for fact in ("In all: 3.00 GPU minutes, 1 flaky.", "5 passed, 1 flaky", "before they passed (1)"):
        assert fact in shown
        assert fact in summary
    assert "fa4: 12 verified, 1 wrong, 30 repeats, 4 unverified" in shown
    assert "unverified: 4 x `dropout` | 3.00 |" in summary


def test_the_grid_has_a_row_for_each_variant_and_a_line_for_each_shard(project, views):
    for changes in project.divide()[:3]:
        project.result("l3", "h100", calling={"fa4": 4}, **changes)
    good = "passed (5), 4 of 5 called FA4"
    rows = [line for line in views()[1].splitlines() if line.startswith("| `l3`")]
    assert rows == [
        f"| `l3`<br>torch-2.10.0 |  | 1/2 {good}<br>2/2 {good} | not covered |",
        f"| `l3`<br>torch-2.11.0 |  | 1/2 {good}<br>2/2 **missing** | not covered |",
    ]


@pytest.mark.parametrize("flood", ["skip_reasons", "reasons", "not_calling", "flaky", "concessions"])
def test_no_flood_hides_a_failure(project, views, flood):
    texts = [f"{number} {'words ' * 20}" for number in range(15_000)]
    shaped = {
        "skip_reasons": dict.fromkeys(texts, 1),
        "concessions": [{"kind": "dirty_tree", "detail": text} for text in texts],
    }
    failure = {"test": "test_the_one", "message": "off by 3"}
    project.result("l3", "h100", status="failed", failures=[failure], **{flood: shaped.get(flood, texts)})
    for view in views():
        assert "test_the_one" in view
        assert "off by 3" in view
        assert "and 149" in view
        assert len(view) < 50_000


def test_each_job_is_named_with_its_failure_even_if_the_summary_is_cut(project, views):
    project.matrix["suites"]["l0"] = MATRIX["suites"]["l0"] | {"shards": 60}
    project.commit()
    for shard in range(1, 61):
        failures = [{"test": f"test_{shard}_{number}", "message": "x" * 2000} for number in range(10)]
        project.result("l0", "cpu", shard=f"{shard}/60", status="failed", failures=failures)
    summary = views()[1]
    assert len(summary.encode()) < 2**20
    assert summary.endswith("The rest is in the job's log.\n")
    assert "| l0 on cpu, shard 60/60 | `test_60_0` |" in summary
