import json
import multiprocessing
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attn
from attn import cli
from attn.bench import commands, contenders, shapes, tune
from attn.bench.records import Case, Machine, Outcome, Results
from attn.selection import dispatch, rankings
from attn.spec.call import Call, Extent, Gpu

H100 = Gpu("H100", (9, 0))
STACK = {"cudnn": "9.19.0", "sdpa": "2.11.0", "fa3": "3.0.0"}


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(rankings, "SHIPPED", tmp_path / "data")
    monkeypatch.setattr(rankings, "installed_versions", lambda: STACK)
    return tmp_path / "data" / "sm90.json"


def call(batch=2, length=8192, keys=None, extent=None, **changes):
    extent = extent or Extent.dense(batch, length, keys or length)
    causal = Call(torch.device("cuda", 0), H100, torch.bfloat16, extent, 16, 16, 128, 128, 0.1, right=0)
    return causal._replace(**changes)


def case(measured, **times):
    outcomes = {f"attn:{name}": Outcome(time) for name, time in times.items()}
    return Case("a shape", False, False, 1, rankings.Workload.of(measured), outcomes=outcomes)


def save(path, measured, gpu="H100", versions=STACK, **times):
    tune.save(path, Machine(gpu, 90, versions), case(measured, **times), 9)


def ship(path, *runs):
    results = [Results(1, "attn bench", 9, Machine("H200", 90, {}), cases=[each]) for each in runs]
    tune.store(path, tune.preferences(results))


def test_the_nearest_similar_shape_decides(tuning_file):
    save(tuning_file, call(), cudnn=2, fa3=1)
    save(tuning_file, call(16, 1024), cudnn=1, fa3=2)
    assert rankings.ranking(call(1, 4096, dtype=torch.float16)).order == ("fa3", "cudnn")
    assert rankings.ranking(call(8, 2048)).order == ("cudnn", "fa3")
    assert str(tuning_file) in rankings.ranking(call()).source


@pytest.mark.parametrize(
    "unlike",
    [
        call(length=1024),
        call(length=8191),
        call(batch=64),
        call(length=1, keys=8192),
        call(length=0),
        call(right=None),
        call(left=1023),
        call(dim_qk=64, dim_v=64),
        call(heads_kv=2),
        call(needs_grad=True),
        call(dropout_p=0.1),
        call(softcap=30.0),
        call(num_splits=1),
        call(dtype=torch.float32),
        call(extent=Extent.of_lengths([8192] * 2, [8192] * 2)),
        call(extent=Extent.unread(2, 8192, 8192)),
        call(gpu=Gpu("another", (9, 0))),
        call(gpu=None),
    ],
)
def test_a_ranking_is_not_stretched(tuning_file, unlike):
    save(tuning_file, call(), cudnn=1, fa3=2)
    assert rankings.ranking(call()) is not None
    assert rankings.ranking(unlike) is None


def test_a_decode_ranking_leaves_out_lengths_that_cudnn_serves_from_a_bucket(tuning_file):
    save(tuning_file, call(32, 1, keys=8192, right=None), cudnn=1, fa3=2)
    assert rankings.ranking(call(32, 1, keys=4096, right=None)).order == ("cudnn", "fa3")
    assert rankings.ranking(call(32, 1, keys=6144, right=None)) is None


def test_cudnn_leads_at_a_length_that_is_not_round_only_if_that_length_was_tuned(tuning_file):
    save(tuning_file, call(8, 577), cudnn=1, sdpa=2)
    assert rankings.ranking(call(16, 577)).order == ("cudnn", "sdpa")
    assert rankings.ranking(call(8, 600)).order == ("sdpa",)


def test_a_short_calls_ranking_is_not_stretched_to_a_long_one(tuning_file):
    """There the host decided, and here the kernel does."""
    save(tuning_file, call(1, 1024), sdpa=1, fa3=2)
    assert rankings.ranking(call(2, 1024)).order == ("sdpa", "fa3")
    assert rankings.ranking(call(2, 2048)) is None


def test_a_tiny_measurement_covers_what_the_host_bounds(tuning_file):
    save(tuning_file, call(1, 128), cudnn=1, sdpa=2, fa3=3)
    save(tuning_file, call(1, 1024), fa3=1, sdpa=2)
    assert rankings.ranking(call(1, 512)).order == ("cudnn", "sdpa", "fa3")
    assert rankings.ranking(call(1, 1, keys=333, heads_kv=2, right=None)).order == ("sdpa", "fa3")
    assert rankings.ranking(call(2, 1024)).order == ("fa3", "sdpa")
    assert rankings.ranking(call(64, 1, keys=2048, right=None)) is None
    assert rankings.ranking(call(1, 128, needs_grad=True)) is None


def test_the_users_file_wins_only_for_its_own_versions(tuning_file, shipped):
    ship(shipped, case(call(), cudnn=2, fa3=1))
    save(tuning_file, call(), versions=STACK | {"cudnn": "9.20.0"}, cudnn=1, fa3=2)
    assert rankings.ranking(call()) == (("fa3", "cudnn"), "the shipped measurement of a shape on H200")
    save(tuning_file, call(), cudnn=1, fa3=2)
    assert rankings.ranking(call()).order == ("cudnn", "fa3")
    assert rankings.ranking(call(gpu=Gpu("B200", (10, 0)))) is None


def test_shipped_runs_are_joined_by_ratio(shipped):
    ship(shipped, case(call(), cudnn=10, fa3=9), case(call(), cudnn=20, fa4=12))
    assert rankings.ranking(call()).order == ("fa4", "fa3", "cudnn")


def test_each_benchmarked_call_follows_its_own_preference(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *size, generator, **options: torch.empty(*size, **options))
    trials = commands._trials([*shapes.NAMED.values()])
    cases, calls = [], []
    monkeypatch.setattr(dispatch, "explanation", lambda call, forced: calls.append(call._replace(gpu=H100)))
    for trial in trials:
        inputs = contenders.Inputs(trial, torch.device("cpu"))
        attn.explain(*inputs.qkv, **inputs.options)
        cases.append(replace(case(inputs.call, cudnn=1, fa3=2), shape=trial.name))
    tune.store(tmp_path / "fa3.json", Results(1, "attn bench", 9, Machine("H200", 90, STACK), cases=cases))
    monkeypatch.setattr(sys, "argv", ["preferences.py", str(tmp_path / "fa3.json")])
    runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "preferences.py"), run_name="__main__")
    assert [rankings.ranking(each) for each in calls] == [
        (("cudnn", "fa3"), f"the shipped measurement of {trial.name} on H200") for trial in trials
    ]


def test_a_shipped_ranking_does_not_demote_a_generation_that_it_never_timed(shipped):
    ship(shipped, case(call(), cudnn=1, sdpa=2))
    assert rankings.ranking(call()) is None


def test_concurrent_tuning_loses_nothing(tuning_file):
    def work(gpu):
        for batch in (1, 2, 3, 3):
            save(tuning_file, call(batch), gpu=gpu, cudnn=1)

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(gpu,)) for gpu in "abc"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    stored = {profile.gpu: len(profile.measurements) for profile in tune.load(tuning_file).profiles}
    assert stored == {"a": 3, "b": 3, "c": 3}


def test_a_bom_and_crlf_change_nothing(tuning_file):
    save(tuning_file, call(), cudnn=1, fa3=2)
    clean = rankings.ranking(call())
    tuning_file.write_bytes(b"\xef\xbb\xbf" + tuning_file.read_bytes().replace(b"\n", b"\r\n"))
    assert rankings.ranking(call()) == clean


@pytest.mark.parametrize(("word", "field"), [("dense", "layout"), ("causal", "mask")])
def test_a_misspelt_kind_is_named(tuning_file, word, field):
    save(tuning_file, call(), cudnn=1)
    tuning_file.write_text(tuning_file.read_text().replace(word, word.title()))
    with pytest.warns(UserWarning, match=f"workload.{field}: .*'{word}'"):
        assert rankings.ranking(call()) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"version": 2, "profiles": []}), "version 2"),
        (json.dumps({"version": 1, "profiles": [], "mine": 1}), "mine"),
        (json.dumps({"version": 1, "profiles": [{"gpu": 3}]}), "profiles.0.gpu"),
        ('{"version": 1, "prof', "line 1"),
        ("[]", "top level"),
    ],
)
def test_an_unreadable_file_is_named_and_kept(tuning_file, capsys, text, cause):
    tuning_file.parent.mkdir()
    tuning_file.write_text(text)
    with pytest.warns(UserWarning, match=cause):
        assert rankings.ranking(call()) is None
    assert cli.main(["tune"]) == 2
    assert cause in capsys.readouterr().err
    assert tuning_file.read_text() == text


def test_every_shipped_file_reads(monkeypatch):
    monkeypatch.undo()
    for path in rankings.SHIPPED.glob("*.json"):
        assert all(profile.measurements and profile.method for profile in tune.load(path).profiles)


def test_the_shipped_preferences_rank_every_backend_on_every_benchmarked_shape(monkeypatch):
    monkeypatch.undo()
    (profile,) = tune.load(rankings.SHIPPED / "sm90.json").profiles
    assert {each.shape for each in profile.measurements} == set(shapes.NAMED)
    assert {frozenset(each.relative_times) for each in profile.measurements} == {
        frozenset(("fa2", "fa3", "fa4", "cudnn", "sdpa"))
    }
    assert "interleaved rounds" in profile.method
