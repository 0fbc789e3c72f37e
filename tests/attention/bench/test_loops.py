import pytest
import torch

import attn
from attn import cli
from attn.bench import loops, measure, ratios, report
from attn.bench.records import LOOP_NAMES, Case, Machine, Outcome, Results, Settings
from attn.bench.supervisor import Progress, Step
from attn.selection import rankings

pytestmark = pytest.mark.usefixtures("recwarn")  # puts back the handler of warnings, which measuring replaces


def measured(*names, crashes=()):
    progress = Progress(crashes=dict(crashes))
    measure.measure(Settings([], "cpu", 2, False, True, names, 3), progress, lambda message: None)
    return progress.cases


@pytest.mark.parametrize("name", LOOP_NAMES)
def test_attn_is_checked_and_timed_in_each_loop(name, monkeypatch):
    monkeypatch.setattr(loops, "_LAYERS", 2)
    outcomes = measured(name)[name].outcomes
    assert [each.failed for each in outcomes.values() if each.failed] == []
    assert outcomes["attn"].declined if name == "decoding-in-graph" else len(outcomes["attn"].rounds) == 2


def test_a_loop_that_ignores_the_lengths_is_not_timed(monkeypatch):
    attention = attn.attention
    monkeypatch.setattr(attn, "attention", lambda q, k, v, seqlens_kv: attention(q, k, v))
    case = measured("decoding")["decoding"]
    assert "out has a relative error" in case.outcomes["attn"].failed
    assert not case.times


def test_a_loop_that_crashed_leaves_the_others():
    assert list(measured("decoding", "tiny-cpu-call", crashes={Step("decoding"): "it died"})) == [
        "tiny-cpu-call"
    ]


def test_the_seed_decides_the_lengths():
    same, again, other = (loops.Decoding(torch.device("cpu"), seed, 9)._drawn for seed in (1, 1, 2))
    assert torch.equal(same, again)
    assert not torch.equal(same, other)


def test_the_command_runs_only_the_loop_that_is_named(tmp_path):
    arguments = [
        "--device=cpu",
        "--rounds=2",
        "--loop=tiny-cpu-call",
        "--seed=7",
        f"--output={tmp_path / 'run'}",
    ]
    assert cli.main(["bench", *arguments]) == 0
    results = rankings.read(tmp_path / "run.json", Results)
    assert [case.name for case in results.cases] == ["tiny-cpu-call"]
    assert "--seed=7" in results.command


def test_runs_are_set_side_by_side():
    def run(library, ours):
        outcomes = {"attn": Outcome(ours, peak_bytes=5), library: Outcome(10), "sdpa": Outcome(20)}
        case = Case("decoding", False, False, 0, outcomes=outcomes, loop=True, cache_bytes=1000)
        return Results(1, "attn bench", 2, Machine("H100", 90, {library: "1"}), cases=[case])

    assert [value for _, value in ratios.figures(run("fa3", 11))] == ["1.100 (fa3)", "0.50%"]
    assert "| 1.100 (fa3) | 0.900 (fa4) |" in report.markdown([run("fa3", 11), run("fa4", 9)])
