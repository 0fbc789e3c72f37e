"""The sample, and the verdict on timings whose truth is known."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from attn_qa.compare import verdict, workload
from attn_qa.compare.records import Outcome, Replay, Settings
from attn_qa.model.recording import CountedCall, Recording

CALL = CountedCall(
    **{"device": "cuda", "dtype": "bfloat16", "layout": "dense", "heads": 16, "kv_heads": 16, "dim": 128},
    **{
        "value_dim": 128,
        "batch": 1,
        "queries": [64],
        "keys": [64],
        "right": 0,
        "kernel": "fa2",
        "forward": 1,
    },
)


def recording(*changes):
    return Recording(version=1, calls=tuple(CALL.model_copy(update=change) for change in changes))


def sized(length, **more):
    return {"queries": (length,), "keys": (length,), **more}


def test_a_sample_of_many_calls_gives_their_time_and_keeps_a_rare_kind():
    def seconds(call):  # Unlike the sampler's estimate: another overhead, a linear part, and whole tiles.
        tiles = -(-call.queries[0] // 128)
        return 1e-5 + call.batch * (2e-6 * tiles + 2.5e-7 * tiles * (tiles + 1) / 2)

    lot = random.Random(3)
    shapes = Counter((lot.randint(1, 16), 1 + int(lot.lognormvariate(7, 1)) % 32768) for _ in range(20_000))
    many = (sized(length, batch=batch, forward=count) for (batch, length), count in shapes.items())
    whole = recording(*many, sized(8, softcap=30.0))
    sample = workload.sample(whole, 24)
    assert (len(sample.sample), sample.calls, sample.distinct) == (24, 20_001, len(shapes) + 1)
    assert [each.calls for each in sample.sample if each.call.softcap] == [1]
    estimate = sum(each.weight * seconds(each.call) for each in sample.sample)
    assert estimate == pytest.approx(sum(call.forward * seconds(call) for call in whole.calls), rel=0.1)


def test_a_short_recording_is_replayed_whole_by_its_counts():
    whole = recording(
        {"forward": 10, "backward": 5},  # As with activation checkpointing.
        {"forward": 2, "kernel": "flash"},
        sized(9, device="cpu", forward=3),
    )
    sample = workload.sample(whole, 24)
    assert [(each.training, each.calls, each.weight) for each in sample.sample] == [
        (True, 5, 5),
        (False, 7, 7),
    ]
    assert sample.left_out == {"made on another device": 3}
    assert workload.sample(whole, 24, "cpu").calls == 3


def test_kinds_that_do_not_fit_are_counted():
    sample = workload.sample(recording({"heads": 32}, {"heads": 64}, {"forward": 1}), 2)
    assert [each.call.heads for each in sample.sample] == [64, 32]
    assert sample.left_out == {"of kinds that the sample has no room for": 1}


WORKLOAD = workload.sample(recording(sized(4096, forward=9), sized(2048), sized(64)), 24)


def timed(lot, factors=(1, 1, 1), noise=0.02, rounds=15, **fields):
    """One turn in ten is interrupted."""

    def turn():
        return lot.lognormvariate(0, noise) * (3 if lot.random() < 0.1 else 1)

    outcomes = [
        Outcome(seconds=[factor * each.call.keys[0] ** 2 * turn() for _ in range(rounds)], **fields)
        for each, factor in zip(WORKLOAD.sample, factors, strict=True)
    ]
    return Replay(environment="one", outcomes=outcomes)


def confirmed(measurements):
    replayer = SimpleNamespace(workload=WORKLOAD, settings=Settings(), replay=lambda *_: next(measurements))
    return verdict.confirmed(replayer, [SimpleNamespace(label="one")] * 2, next(measurements))


@pytest.mark.parametrize(
    ("factors", "noise", "statuses"),
    [
        ((1, 1, 1), 0.02, {"passed"}),
        ((1.1, 1.1, 1.1), 0.01, {"regressed"}),
        ((1, 1, 2), 0.02, {"passed"}),  # That call is a sliver of the time.
        ((1.04, 1.04, 1.04), 0.3, {"passed", "undecided"}),
    ],
)
def test_noise_is_never_a_regression(monkeypatch, factors, noise, statuses):
    monkeypatch.setattr(verdict, "_RESAMPLES", 200)
    monkeypatch.setattr(verdict, "_TAIL", 1)
    lot = random.Random(5)

    def measurements():
        for rounds in (15, 30, 30):
            yield timed(lot, factors, noise, rounds), timed(lot, noise=noise, rounds=rounds)

    found = {confirmed(measurements()).status for _ in range(10)}
    assert found <= statuses
    assert ("undecided" in found) == ("undecided" in statuses)


@pytest.mark.parametrize("factors", [(1.2, 1), (1.2, 1.2, 1)])
def test_a_loss_that_fresh_processes_do_not_repeat_is_undecided(factors):
    lot = random.Random(0)
    found = confirmed((timed(lot, [factor] * 3, 0), timed(lot, noise=0)) for factor in factors)
    assert found.status == "undecided"
    assert [float(reason.split()[3]) for reason in found.reasons] == list(factors)


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [(0.004, 0.002, "regressed"), (0.0025, 0.002, "passed"), (0.001, 0, "passed")],
)
def test_a_larger_error_is_a_regression_unless_rounding_explains_it(ours, theirs, status):
    replays = (timed(random.Random(0), errors={"dk": error}) for error in (ours, theirs))
    assert verdict.judge(WORKLOAD, Settings(), *replays).status == status


@pytest.mark.parametrize(
    ("reason", "status"), [("no softcap", "regressed"), ("OutOfMemoryError: ", "undecided")]
)
def test_a_call_that_is_no_longer_served_counts(reason, status):
    whole = timed(random.Random(0))
    lacking = whole.model_copy(update={"outcomes": (*whole.outcomes[:2], Outcome(not_served=reason))})
    assert verdict.judge(WORKLOAD, Settings(), lacking, whole).status == status
    assert verdict.judge(WORKLOAD, Settings(), whole, lacking).status == "passed"
