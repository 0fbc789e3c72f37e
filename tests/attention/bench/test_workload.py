import json
import random

import pytest
import torch

from attn import cli
from attn.bench import checking, commands, direct, measure, recording, report
from attn.bench.contenders import Inputs
from attn.bench.records import Case, Machine, Outcome, Results, Sample, Settings
from attn.bench.supervisor import Progress
from attn.selection import rankings
from support import public_functions

pytestmark = pytest.mark.usefixtures("recwarn")  # puts back the handler of warnings, which measuring replaces
CALL = {"device": "cpu", "dtype": "bfloat16", "layout": "dense", "heads": 4, "kv_heads": 2, "dim": 16}
CALL |= {
    "value_dim": 16,
    "batch": 2,
    "queries": [12],
    "keys": [12],
    "kernel": "fa2",
    "forward": 1,
    "backward": 1,
}
CACHE = {"layout": "cache", "queries": [1], "keys": [5, 32], "cache_length": 32, "backward": 0}


@pytest.fixture
def written(tmp_path):
    def write(*changes):
        path = tmp_path / "calls.json"
        path.write_text(json.dumps({"version": 1, "calls": [CALL | change for change in changes]}))
        return path

    return write


@pytest.mark.parametrize(
    ("change", "libraries"),
    [
        ({"left": 3, "right": 2, "keys": [20], "dtype": "float32", "value_dim": 8}, "fa2 fa3 fa4"),
        ({"right": 2, "softcap": 1.5, "deterministic": True}, "fa2 fa3 fa4"),
        ({"layout": "packed", "queries": [9, 0], "keys": [14, 3], "right": 0}, "fa2 fa3 fa4"),
        (CACHE, "fa2 fa3 fa4"),
        (CACHE | {"page_size": 16, "queries": [3, 1], "right": 0}, "fa2 fa3 fa4"),
        ({"alibi": True, "right": 0}, "fa2"),
        ({"sinks": True}, "fa4"),
        ({"bias": "bk"}, ""),
        ({"dropout": 0.5}, "fa2"),
    ],
)
def test_a_recorded_call_is_checked_and_timed_as_it_was_made(written, monkeypatch, change, libraries):
    trials, _ = recording.trials(written(change), "cpu", 24)
    progress = Progress()
    measure.measure(Settings(trials, "cpu", 2, tunes=False, compares=True), progress, lambda message: None)
    (case,) = progress.cases.values()
    assert [each.failed for each in case.outcomes.values() if each.failed] == []
    assert "attn" in case.times

    monkeypatch.setattr(direct, "library", public_functions.library)
    inputs, serving = Inputs(trials[0], torch.device("cpu")), []
    for name in ("fa2", "fa3", "fa4"):
        try:
            out = direct.first(inputs._flash_attention(name)(*inputs.qkv))
        except direct.Declined:
            continue
        checking.check([out], checking.expected(inputs))
        serving.append(name)
    assert serving == libraries.split()


def test_a_long_recording_is_cut_to_a_sample_with_the_same_work(written):
    lot = random.Random(1)
    lengths = lot.sample(range(64, 20_000), 2000)
    calls = [{"queries": [n], "keys": [n], "right": 0, "forward": 3, "backward": 3} for n in lengths]
    trials, sample = recording.trials(written(*calls, {"sinks": True}, {"chunk": 4, "forward": 7}), "cpu", 12)
    assert (sample.calls, sample.distinct, sample.size, [*sample.left_out.values()]) == (6001, 2001, 12, [7])
    assert sum(trial.calls for trial in trials if trial.shape.sinks) == 1
    work = sum(trial.weight * trial.shape.length**2 for trial in trials)
    assert work == pytest.approx(3 * sum(n**2 for n in lengths), rel=0.01)


def test_totals_are_weighted_by_counts():
    cases = [
        Case(
            "1",
            True,
            False,
            1,
            small=True,
            weight=9000,
            calls=9,
            outcomes={"attn": Outcome(1), "fa3": Outcome(2)},
        ),
        Case("2", True, False, 1, small=True, weight=1000, calls=1, outcomes={"attn": Outcome(10)}),
    ]
    run = Results(1, "attn bench", 2, Machine("H100", 90, {}), cases=cases, sample=Sample("a", 10, 5, 2, {}))
    page = report.markdown([run])
    assert "10 calls, 5 distinct, replayed by a sample of 2." in page
    assert "| attn | 100.0% | 19.0 | 1.000 |\n| fa3 | 90.0% | 18.0 | 2.000 |" in page


def test_tuning_takes_the_calls_that_a_ranking_can_cover(written, monkeypatch, capsys, tuning_file):
    def on_cpu(settings, command, timeout):
        progress = Progress()
        settings = Settings(settings.trials, "cpu", 2, settings.tunes, settings.compares)
        measure.measure(settings, progress, lambda message: None)
        return Results(1, command, 2, Machine("CPU", None, {}), cases=[*progress.cases.values()])

    monkeypatch.setattr(commands, "_run", on_cpu)
    assert cli.main(["tune", f"--workload={written({'right': 0}, {'bias': 'k'})}"]) == 0
    assert "mask, forward and backward: no ranking covers" in capsys.readouterr().out
    (profile,) = rankings.read(tuning_file, rankings.TuningFile).profiles
    assert [(each.workload.mask, each.workload.length_q) for each in profile.measurements] == [("causal", 12)]


@pytest.mark.parametrize(
    ("change", "cause"), [({"batch": 0}, "calls.0.batch"), ({"chunk": 4}, "no call that attn can replay")]
)
def test_a_bad_recording_is_named(written, capsys, change, cause):
    assert cli.main(["bench", f"--workload={written(change)}"]) == 2
    assert cause in capsys.readouterr().err
