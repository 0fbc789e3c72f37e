"""Selection as a table over GPUs, calls, installed stacks and switches."""

import dataclasses
import logging
import warnings
from unittest.mock import Mock

import pytest
import torch

import attn
from attn.backends import BACKENDS, toolchain
from attn.selection import dispatch, rankings
from attn.selection.choice import choose
from attn.spec.call import Extent, Gpu
from support.cases import BY_NAME

ALL = ("fa2", "fa3", "fa4", "cudnn")
WITH_TRITON = (*ALL, "triton")
SMS = (80, 86, 89, 90, 100, 103, 110, 120)


def stack(installed=ALL):
    """The real backends' limits, with these libraries taken as installed whole."""
    backends = {name: type(backend)() for name, backend in BACKENDS.items()}
    for name in WITH_TRITON:
        backends[name].status = (
            attn.Status(True, "1") if name in installed else attn.Status(False, None, "not installed")
        )
        backends[name].installed_limits = lambda call: iter(())
    return backends


def call_on(sm, case="causal", **changes):
    chosen = BY_NAME[case]
    if chosen.lengths_q == (200, 200):  # a round length, for which cuDNN keeps its place
        chosen = dataclasses.replace(
            chosen, lengths_q=(256, 256), lengths_kv=chosen.lengths_kv and (2048, 2048)
        )
    return chosen.call("cuda:0", Gpu("test", divmod(sm, 10)))._replace(**changes)


@pytest.fixture(autouse=True)
def unmeasured(monkeypatch):
    monkeypatch.setattr(rankings, "ranking", lambda call: None)


@pytest.mark.parametrize(
    ("installed", "case", "changes", "expected"),
    [
        # SM:                 80  86  89  90  100 103 110 120
        (ALL, "causal", {}, "fa2 fa2 fa2 fa3 fa4 fa4 fa4 fa2"),
        (ALL, "causal", {"dtype": torch.float32}, "sdpa sdpa sdpa sdpa sdpa sdpa sdpa sdpa"),
        (ALL, "causal", {"dtype": torch.float64}, "math math math math math math math math"),
        (ALL, "causal", {"dim_qk": 20, "dim_v": 20}, "math math math math math math math math"),
        (ALL, "causal", {"dim_qk": 512, "dim_v": 512}, "sdpa sdpa sdpa sdpa sdpa sdpa sdpa sdpa"),
        (ALL, "causal", {"scale": -1.0}, "math math math math math math math math"),
        (ALL, "softcap", {"dropout_p": 0.1}, "math math math math math math math math"),
        (ALL, "one-split", {}, "fa3 fa3 fa3 fa3 fa4 fa4 fa4 fa4"),
        (("fa4",), "two-splits", {}, "- - - - fa4 fa4 fa4 -"),
        (("fa4",), "causal", {}, "sdpa sdpa sdpa fa4 fa4 fa4 fa4 sdpa"),
        (("fa4",), "softcap", {}, "math math math fa4 fa4 fa4 fa4 math"),
        (("fa4",), "softcap", {"needs_grad": False}, "fa4 fa4 fa4 fa4 fa4 fa4 fa4 fa4"),
        (("fa4",), "causal", {"dim_qk": 160, "dim_v": 160}, "sdpa sdpa sdpa fa4 sdpa sdpa sdpa sdpa"),
        (("fa4",), "causal", {"dim_v": 256, "needs_grad": False}, "sdpa " * 8),
        (("fa4",), "causal", {"dim_v": 128, "needs_grad": False}, "sdpa sdpa sdpa sdpa fa4 fa4 fa4 sdpa"),
        (("fa4",), "causal", {"dim_qk": 128, "dim_v": 96}, "sdpa sdpa sdpa sdpa fa4 fa4 fa4 sdpa"),
        (("fa4",), "causal", {"dim_qk": 128, "dim_v": 64}, "sdpa sdpa sdpa fa4 fa4 fa4 fa4 sdpa"),
        (("fa3",), "causal", {}, "fa3 fa3 fa3 fa3 sdpa sdpa sdpa sdpa"),
        (("fa2", "fa3", "fa4"), "causal", {"dropout_p": 0.1}, "fa2 fa2 fa2 fa2 fa2 fa2 fa2 fa2"),
        (("fa2", "cudnn"), "causal", {}, "fa2 fa2 fa2 cudnn cudnn cudnn cudnn fa2"),
        ((), "packed-window", {}, "sdpa sdpa sdpa sdpa sdpa sdpa sdpa sdpa"),
        (("cudnn",), "decode", {"needs_grad": False}, "sdpa sdpa sdpa sdpa sdpa sdpa sdpa sdpa"),
    ],
)
def test_choice(installed, case, changes, expected):
    chosen = [choose(call_on(sm, case, **changes), stack(installed), {}).backend or "-" for sm in SMS]
    assert chosen == expected.split()


@pytest.mark.parametrize("sm", [100, 103])
def test_packed_training_with_dropout_prefers_fa2_on_blackwell(sm, monkeypatch, caplog):
    call, backends = call_on(sm, "packed-causal", dropout_p=0.1), stack()
    assert backends["cudnn"].refusals(call) == []
    assert backends["fa2"].refusals(call) == []
    monkeypatch.setattr(dispatch, "BACKENDS", backends)
    with caplog.at_level(logging.INFO, "attn"):
        assert dispatch.backend_for(call).name == "fa2"
    assert "packed training with dropout prefers fa2" in caplog.text
    assert choose(call, stack(["cudnn"]), {}).backend == "cudnn"
    assert choose(call, backends, {"fa2": "NVTE_FLASH_ATTN=0"}).backend == "cudnn"
    for other in (
        call._replace(needs_grad=False),
        call_on(sm, "causal", dropout_p=0.1),
        call_on(90, "packed-causal", dropout_p=0.1),
    ):
        assert choose(other, backends, {}).backend == "cudnn"


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_cudnn_plans_only_for_lengths_that_are_round_or_repay_it(sm):
    backends = stack(["cudnn"])

    def chosen(length):
        return choose(
            call_on(sm, heads_q=16, heads_kv=16, extent=Extent.dense(8, length, length)), backends, {}
        ).backend

    assert [length for length in range(500, 3100, 2) if chosen(length) == "cudnn"] == [512, 1024, 2048, 3072]
    assert {chosen(601), chosen(640)} == {"sdpa"}
    assert chosen(75_600) == "cudnn"


@pytest.mark.parametrize(
    ("installed", "batch", "expected"),
    [(ALL, 32, "fa3"), (ALL, 1, "fa2"), (["fa4"], 32, "fa4"), (["fa4"], 1, "sdpa"), (["cudnn"], 32, "sdpa")],
)
def test_a_cache_goes_to_a_kernel_that_reads_it_in_place(installed, batch, expected):
    inference = {"needs_grad": False, "needs_lse": False, "heads_q": 32, "heads_kv": 8}
    call = call_on(90, "decode", extent=Extent.of_cache(batch, 1, 8192), optional=("used_kv",), **inference)
    assert choose(call, stack(installed), {}).backend == expected


@pytest.mark.parametrize(
    ("batch", "changes", "expected"),
    [
        (1, {}, "sdpa"),
        (32, {}, "fa3"),
        (1, {"heads_kv": 32}, "fa3"),
        (1, {"dim_qk": 192}, "fa3"),
    ],
)
def test_a_small_cache_that_grows_goes_to_the_kernel_that_is_quickest_to_launch(batch, changes, expected):
    inference = {"needs_grad": False, "needs_lse": False, "heads_q": 32, "heads_kv": 8} | changes
    call = call_on(90, "decode", extent=Extent.dense(batch, 1, 8000), **inference)
    assert choose(call, stack(["fa3"]), {}).backend == expected


CACHE = {"extent": Extent.of_cache(32, 1, 8192), "optional": ("used_kv",)}
PAGED = CACHE | {"optional": ("used_kv", "block_table"), "page_size": 256}
MASKED = {"optional": ("attn_mask",), "mask_dtype": torch.bool}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # SM: 80 90 100
        ({}, "fa2 triton fa4"),
        (CACHE, "fa2 triton fa4"),
        (MASKED, "triton triton triton"),
        (CACHE | {"heads_q": 64, "heads_kv": 1}, "fa2 triton fa4"),
        (CACHE | {"heads_q": 128, "heads_kv": 1}, "fa2 triton fa4"),
        (PAGED | {"heads_q": 128, "heads_kv": 1}, "fa2 triton fa4"),
        (PAGED | {"heads_q": 128, "heads_kv": 1, "extent": Extent.of_cache(256, 1, 8192)}, "fa2 fa3 fa4"),
        (CACHE | {"heads_q": 128, "heads_kv": 1, "extent": Extent.of_cache(256, 1, 8192)}, "fa2 fa3 fa4"),
        (CACHE | {"heads_q": 128, "heads_kv": 1, "extent": Extent.of_cache(2, 4, 700)}, "fa2 fa3 fa4"),
        (PAGED, "fa2 triton fa4"),
        (PAGED | {"heads_q": 32, "heads_kv": 8}, "fa2 triton fa4"),
        (PAGED | {"extent": Extent.of_cache(2, 4, 700)}, "fa2 triton fa4"),
        (PAGED | {"extent": Extent.of_cache(2, 17, 700)}, "fa2 fa3 fa4"),
        ({"extent": Extent.dense(2, 2, 700)}, "fa2 fa3 fa4"),
        ({"needs_grad": True}, "fa2 fa3 fa4"),
        (MASKED | {"dim_qk": 512, "dim_v": 512}, "sdpa sdpa sdpa"),
    ],
)
def test_which_steps_go_to_the_decoding_kernel(changes, expected):
    calls = (
        call_on(sm, "decode", **{"needs_grad": False, "needs_lse": False} | changes) for sm in (80, 90, 100)
    )
    assert [choose(call, stack(WITH_TRITON), {}).backend for call in calls] == expected.split()


def test_without_fa3_many_heads_on_one_key_head_go_to_the_decoding_kernel():
    call = call_on(90, "decode", needs_grad=False, heads_q=128, heads_kv=1, **PAGED)
    assert choose(call, stack(["triton", "fa4"]), {}).backend == "triton"


def test_a_ranking_decides_a_step_unless_it_has_a_mask(monkeypatch):
    monkeypatch.setattr(rankings, "ranking", lambda call: rankings.Ranking(("sdpa",), "a measurement"))
    step = call_on(90, "decode", needs_grad=False)
    assert choose(step, stack(WITH_TRITON), {}).backend == "sdpa"
    assert choose(step._replace(**MASKED), stack(WITH_TRITON), {}).backend == "triton"


def test_with_no_c_compiler_a_step_runs_elsewhere_and_nothing_warns(monkeypatch):
    backends = stack() | {"triton": type(BACKENDS["triton"])()}
    monkeypatch.setattr(dispatch, "BACKENDS", backends)
    monkeypatch.setattr("attn.backends.guards.build_nothing", Mock(side_effect=RuntimeError("no cc")))
    monkeypatch.setattr(toolchain, "problem", toolchain.problem.__wrapped__)
    step = call_on(90, "decode", needs_grad=False)
    with warnings.catch_warnings(action="error"):
        assert dispatch.backend_for(step).name == "fa3"
    assert "no cc" in dispatch.explanation(step).rejected["triton"][0]


def test_tuning_files_that_name_no_triton_still_match():
    assert BACKENDS["triton"].installed_version()
    assert "triton" not in rankings.installed_versions()


def test_a_measured_ranking_comes_first_and_is_named(monkeypatch):
    monkeypatch.setattr(rankings, "ranking", lambda call: rankings.Ranking(("fa4", "cudnn"), "a measurement"))
    assert str(choose(call_on(90), stack(), {})) == "fa4, by a measurement"
    assert choose(call_on(90), stack(["fa3"]), {}).backend == "fa3"


@pytest.mark.parametrize(
    ("variables", "expected", "named"),
    [
        ({"NVTE_FLASH_ATTN_V3": "0"}, "fa4", "NVTE_FLASH_ATTN_V3=0"),
        ({"NVTE_FLASH_ATTN_V3": "0", "NVTE_FLASH_ATTN_V4": "0"}, "cudnn", "NVTE_FLASH_ATTN_V4=0"),
        ({"NVTE_FLASH_ATTN": "0"}, "cudnn", "NVTE_FLASH_ATTN=0"),
        ({"NVTE_FLASH_ATTN": "0", "NVTE_FUSED_ATTN": "0"}, "sdpa", "NVTE_FUSED_ATTN=0"),
        ({"NVTE_FLASH_ATTN": "1", "NVTE_FLASH_ATTN_V2": "0"}, "fa3", "default order"),
        ({"ATTN_BACKENDS": " Math, cudnn"}, "cudnn", "ATTN_BACKENDS=Math, cudnn"),
        ({"ATTN_BACKENDS": "fa2", "NVTE_FLASH_ATTN": "0"}, "fa2", "ATTN_BACKENDS=fa2"),
        ({"ATTN_BACKENDS": ""}, "fa3", "default order"),
    ],
)
def test_switches(monkeypatch, variables, expected, named):
    monkeypatch.setattr(dispatch, "BACKENDS", stack())
    assert dispatch.backend_for(call_on(90)).name == "fa3"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert dispatch.backend_for(call_on(90)).name == expected
    assert named in dispatch.explanation(call_on(90)).decided_by


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ATTN_BACKENDS", "fa5", "names fa5; the backends are fa2"),
        ("NVTE_FUSED_ATTN", "off", "NVTE_FUSED_ATTN must be"),
    ],
)
def test_a_mistyped_switch_is_an_error(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        attn.attention(*torch.ones(3, 1, 4, 2, 8))


def test_no_backend_left_raises_with_every_reason(monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    inputs = torch.ones(3, 1, 4, 2, 8)
    assert attn.explain(*inputs, softcap=1.0).backend is None
    with pytest.raises(
        attn.BackendError, match=r"sdpa: has no softcap(.|\n)*math: turned off by NVTE_UNFUSED_ATTN=0"
    ):
        attn.attention(*inputs, softcap=1.0)
    assert attn.attention(*inputs, softcap=1.0, backend="math").eq(1).all()


def test_falling_to_math_on_a_gpu_warns_once_with_the_reasons(monkeypatch):
    monkeypatch.setattr(dispatch, "BACKENDS", stack())
    with pytest.warns(attn.FallbackWarning, match="fa2: cannot combine softcap with dropout") as caught:
        assert {dispatch.backend_for(call_on(90, "softcap", dropout_p=p)).name for p in (0.1, 0.2)} == {
            "math"
        }
    assert len(caught) == 1


def test_a_fallback_made_an_error_stays_one(monkeypatch):
    monkeypatch.setattr(dispatch, "BACKENDS", stack())
    with warnings.catch_warnings(action="error", category=attn.FallbackWarning):
        for _ in range(2):
            with pytest.raises(attn.FallbackWarning):
                dispatch.backend_for(call_on(90, dtype=torch.float64))


def test_the_same_reasons_in_another_order_do_not_warn_again(monkeypatch):
    monkeypatch.setattr(dispatch, "BACKENDS", stack())
    calls = (call_on(90, case, dtype=torch.float64, needs_grad=False) for case in ("full", "decode"))
    with pytest.warns(attn.FallbackWarning) as caught:
        assert {dispatch.backend_for(call).name for call in calls} == {"math"}
    assert len(caught) == 1


@pytest.mark.parametrize(("level", "lines"), [("0", 0), ("1", 1), ("2", 2)])
def test_nvte_debug_logs_the_selection(monkeypatch, caplog, level, lines):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", level)
    try:
        for _ in range(2):
            attn.attention(*torch.ones(3, 1, 4, 2, 8))
    finally:
        dispatch.logger.setLevel(logging.NOTSET)
    assert caplog.messages.count(f"Selected backend = sdpa ({torch.__version__})") == lines


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorchs_global_switch_asks_for_determinism(monkeypatch, compiled):
    attention = torch.compile(attn.attention, backend="eager") if compiled else attn.attention
    backward = Mock(wraps=BACKENDS["sdpa"].backward)
    monkeypatch.setattr(BACKENDS["sdpa"], "backward", backward)
    q = torch.ones(1, 4, 2, 8, requires_grad=True)
    for switch in (True, False):
        torch.use_deterministic_algorithms(switch)
        try:
            attention(q, q, q).sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
        *_, call, _ = backward.call_args.args
        assert call.deterministic is switch
