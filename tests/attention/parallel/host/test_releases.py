"""The merge of each FlashAttention release's results, on stand-ins with its signature. No kernel runs."""

import tempfile

import pytest

import attn
from attention.parallel.trials import judge, run_sharded
from attn.parallel.peers import Peers
from support import stand_ins
from support.cases import Case

CASE = Case("B3", (4, 8), layout="packed", causal=True)


def with_release(backend, release):
    with tempfile.TemporaryDirectory() as folder, stand_ins.staged(folder, on_cpu=True) as site:
        getattr(site, backend)(release)
        try:
            return run_sharded(attn.ContextParallel(), CASE, backend=backend), len(stand_ins.CALLS)
        except attn.BackendError as error:
            return str(error), len(stand_ins.CALLS)


@pytest.mark.parametrize(
    ("backend", "release"),
    [("fa2", "2.6.3"), ("fa2", "2.7.4"), ("fa2", "2.8.3"), ("fa3", "3.0.0+g0251105a"), ("fa4", "4.0.0b43")],
)
def test_each_supported_release_merges_to_one_process(worlds, backend, release):
    results, calls = zip(*worlds[2].run(with_release, backend, release), strict=True)
    assert calls == (4, 4), results
    judge(CASE, results)


@pytest.mark.parametrize("release", ["2.3.6", "2.5.9"])
def test_a_release_with_a_padded_lse_is_refused_by_name(worlds, release):
    for message, calls in worlds[2].run(with_release, "fa2", release):
        assert f"flash-attn {release} is outside the supported range" in message
        assert calls == 0


def test_fa3_is_told_the_margin_in_both_directions():
    with tempfile.TemporaryDirectory() as folder, stand_ins.staged(folder, on_cpu=True) as site:
        site.fa3("3.0.0+g0251105a")
        run_sharded(attn.ContextParallel(Peers(), sm_margin=8), CASE, backend="fa3")
        assert [arguments["sm_margin"] for _, arguments in stand_ins.CALLS] == [8, 8]
