"""Binding to every recorded release of FA2, FA3 and FA4, through stand-ins."""

import dataclasses

import pytest
import torch

import attn
from attn.backends.flash import cache
from support import stand_ins
from support.cases import Case
from support.stand_ins import CALLS, SIGNATURES

SUPPORTED = [
    *(("fa2", release) for release in ("2.6.3", "2.7.4", "2.8.3")),
    *(("fa3", release) for release in ("3.0.0b1+g7ae5f8c8", "3.0.0+g0251105a")),
    *(("fa4", release) for release in SIGNATURES["flash-attn-4"]),
]
TOO_OLD = [
    ("fa2", "2.3.6", "flash-attn 2.3.6 is outside the supported range"),
    ("fa2", "2.5.9", "flash-attn 2.5.9 is outside the supported range"),
    ("fa3", "3.0.0b1+gdfe1a59e", "flash-attn-3 3.0.0b1 has the interface of 2024"),
    ("fa3", "3.0.0b1+ga5a75274", "flash-attn-3 3.0.0b1 has the interface of 2024"),
]
SMALL = Case("small", (9, 9), (6, 6), dims=(8, 8), dtype=torch.float32)
MASKS = {
    "causal": {"causal": True},
    "full": {"softmax_scale": 0.5},
    "window": {"window_size": (2, 1), "softcap": 1.5},
    "open-right": {"window_size": (2, -1)},
}


def test_every_recorded_release_is_covered():
    covered = {release for _, release, *_ in SUPPORTED + TOO_OLD}
    assert covered == {release for releases in SIGNATURES.values() for release in releases}


@pytest.mark.parametrize(("backend", "release"), SUPPORTED)
def test_forward_and_backward_under_each_naming(cpu_site, backend, release):
    getattr(cpu_site, backend)(release)
    packed = dataclasses.replace(SMALL, lengths_q=(3, 5, 2), lengths_kv=(7, 4, 0), layout="packed")
    for case in (SMALL, packed):
        for mask in MASKS.values():
            problem = dataclasses.replace(case, **mask).build("cpu")
            problem.check(problem.run(backend=backend))
    assert len(CALLS) == 4 * len(MASKS)


@pytest.mark.parametrize(("backend", "release", "reason"), TOO_OLD)
def test_older_releases_are_refused_by_name(site, backend, release, reason):
    getattr(site, backend)(release)
    assert not attn.status()[backend].usable
    assert reason in attn.status()[backend].reason


def test_the_distribution_name_of_2024_is_refused(site):
    site.fa3("3.0.0b1+ga5a75274", distribution="flashattn-hopper")
    assert "flashattn-hopper 3.0.0b1 is FA3 from 2024" in attn.status()["fa3"].reason


@pytest.mark.parametrize("nested", [False, True])
def test_fa3_is_found_in_both_layouts(cpu_site, nested):
    cpu_site.fa3(nested=nested)
    assert attn.status()["fa3"] == attn.Status(True, "3.0.0")
    problem = SMALL.build("cpu")
    problem.check(problem.run(backend="fa3"))


@pytest.mark.parametrize("fourth", ["cu_seqlens_q", "qv"])
def test_fa4s_fourth_parameter_does_not_matter(cpu_site, fourth):
    signatures = {
        name: [parameter for parameter in parameters if parameter != "qv" or fourth == "qv"]
        for name, parameters in SIGNATURES["flash-attn-4"]["4.0.0b11"].items()
    }
    assert signatures["_flash_attn_fwd"][3] == fourth
    cpu_site.fa4("4.0.0b11", stand_ins.source("flash-attn-4", "4.0.0b11", signatures))
    problem = Case("B1", (3, 5), layout="packed", causal=True).build("cpu")
    problem.check(problem.run(backend="fa4"))


@pytest.mark.parametrize("lengths", [(3, 5), (1, 1)], ids=["8 tokens", "2 tokens"])
@pytest.mark.parametrize(("backend", "release"), SUPPORTED)
def test_the_whole_output_comes_back_whatever_is_returned_with_it(cpu_site, backend, release, lengths):
    getattr(cpu_site, backend)(release)
    problem = Case("B2", lengths, layout="packed").build("cpu")
    problem.check(problem.run(backend=backend))


@pytest.mark.parametrize("lengths", [(3, 5), (1, 1)], ids=["8 tokens", "2 tokens"])
@pytest.mark.parametrize("backend", ["fa2", "fa3", "fa4"])
def test_a_bare_tensor_is_never_unpacked(cpu_site, monkeypatch, backend, lengths):
    monkeypatch.setattr(stand_ins, "_forward_result", lambda distribution, release, out, *_: out)
    getattr(cpu_site, backend)()
    problem = Case("B2", lengths, layout="packed").build("cpu")
    with torch.no_grad():
        out = attn.attention(*problem.inputs, **problem.arguments, backend=backend)
    problem.check((out, None, None, None, None))
    with pytest.raises(attn.BackendError, match="returned a bare tensor, without the LSE"):
        problem.run(backend=backend)


@pytest.mark.parametrize(("backend", "open_side"), [("fa2", -1), ("fa3", -1), ("fa4", None)])
@pytest.mark.parametrize("given", [-1, None])
def test_an_open_side_reaches_each_library_in_its_own_form(cpu_site, backend, open_side, given):
    getattr(cpu_site, backend)()
    SMALL.build("cpu").run(backend=backend, window_size=(given, 2))
    assert [(arguments["window_size_left"], arguments["window_size_right"]) for _, arguments in CALLS] == [
        (open_side, 2)
    ] * 2


@pytest.mark.parametrize("backend", ["fa3", "fa4"])
def test_num_splits_is_passed_on_only_as_a_number(cpu_site, backend):
    getattr(cpu_site, backend)()
    problem = SMALL.build("cpu")
    for num_splits in (None, 3):
        attn.attention(*problem.inputs, num_splits=num_splits, backend=backend)
    assert [arguments.get("num_splits", "absent") for _, arguments in CALLS] == ["absent", 3]


@pytest.mark.parametrize("backend", ["fa2", "fa3", "fa4"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_the_backward(cpu_site, backend, deterministic):
    getattr(cpu_site, backend)()
    SMALL.build("cpu").run(backend=backend, deterministic=deterministic)
    assert CALLS[-1][1]["deterministic"] is deterministic


def test_a_release_without_num_splits_declines_a_number(cpu_site):
    cpu_site.fa4(interface=stand_ins.source("flash-attn-4", "4.0.0b43").replace("num_splits=..., ", ""))
    inputs = SMALL.build("cpu").inputs
    assert attn.explain(*inputs, backend="fa4").backend == "fa4"
    assert attn.explain(*inputs, backend="fa4", num_splits=1).rejected == {
        "fa4": ["this release takes no num_splits"]
    }


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("softcap=..., ", "", "takes no softcap"), ("(q, k, v, ", "(q, k, v, novelty, ", "requires novelty")],
)
def test_an_unknown_signature_is_refused_at_load(site, old, new, reason):
    site.fa4(interface=stand_ins.source("flash-attn-4", "4.0.0b43").replace(old, new))
    assert f"_flash_attn_fwd {reason}" in attn.status()["fa4"].reason


@pytest.mark.parametrize("release", ["2.6.3", "2.8.3"])
def test_fa2_is_given_a_cache_itself_and_no_copy(cpu_site, release):
    cpu_site.fa2(release)
    q, (k, v) = torch.randn(2, 2, 2, 8), torch.randn(2, 2, 2, 9, 8).transpose(2, 3)
    arguments = {"seqlens_kv": [4, 9], "causal": True, "return_lse": True}
    actual = attn.attention(q, k, v, **arguments, backend="fa2")
    torch.testing.assert_close(actual, attn.attention(q, k, v, **arguments, backend="math"))
    assert CALLS[0][1]["k"].data_ptr() == k.data_ptr()


PAGE_LAYOUTS = {
    "apart": lambda k, v: (k, v),
    "alternating": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "heads outside tokens": lambda *both: (x.transpose(1, 2).contiguous().transpose(1, 2) for x in both),
}


@pytest.mark.parametrize("layout", PAGE_LAYOUTS)
@pytest.mark.parametrize(
    ("backend", "queries", "size", "shown"),
    [("fa2", 2, 256, 256), ("fa3", 70, 128, 128), ("fa4", 2, 128, 16), ("fa4", 2, 7, 7)],
)
def test_pages_are_read_in_place_and_never_in_whole_tiles(cpu_site, backend, queries, size, shown, layout):
    getattr(cpu_site, backend)()
    case = dataclasses.replace(SMALL, lengths_q=(queries,) * 2, lengths_kv=(300, 5), layout="padded")
    problem = dataclasses.replace(case, causal=True).build("cpu").as_cache()
    *pools, table = problem.pages(size)
    k, v = PAGE_LAYOUTS[layout](*pools)
    arguments = {**problem.arguments, "block_table": table, "return_lse": True, "backend": backend}
    problem.check((*attn.attention(problem.q, k, v, **arguments), None, None, None))
    assert (CALLS[0][1]["v"].data_ptr(), CALLS[0][1]["v"].shape[1]) == (v.data_ptr(), shown)
    if backend == "fa3":  # with any padding, it loads key by key
        assert CALLS[0][1]["leftpad_k"].tolist() == [0, 0]


@pytest.mark.parametrize("release", ["3.0.0b1+g7ae5f8c8", "3.0.0+g0251105a"])
def test_fa3_is_given_each_row_of_a_cache_as_a_page(cpu_site, release):
    cpu_site.fa3(release, disabled=[])
    q, (k, v) = torch.randn(2, 2, 2, 8), torch.randn(2, 128, 2, 2, 8).transpose(1, 2)
    arguments = {"seqlens_kv": [4, 9], "causal": True, "softcap": 2.0, "return_lse": True}
    actual = attn.attention(q, k, v, **arguments, backend="fa3")
    torch.testing.assert_close(actual, attn.attention(q, k, v, **arguments, backend="math"))
    [(_, given)] = CALLS
    assert given["k"].data_ptr() == k.data_ptr()
    assert (given["page_table"].tolist(), given["leftpad_k"].tolist()) == ([[0], [1]], [0, 0])


@pytest.mark.parametrize(
    ("disabled", "queries"),
    [(["PAGEDKV"], 2), (None, 2), ([], 1025)],
    ids=["no pages", "not told", "prefill"],
)
def test_where_fa3_does_not_read_a_cache_as_pages_it_is_mended(cpu_site, disabled, queries, monkeypatch):
    cpu_site.fa3(disabled=disabled)
    q, k, mended = torch.randn(1, queries, 1, 8), torch.randn(1, 1100, 1, 8), torch.randn(1, queries, 1, 8)
    monkeypatch.setattr(cache, "can_mend", lambda call: True)
    monkeypatch.setattr(cache, "mend", lambda *_: mended)
    assert attn.attention(q, k, k, seqlens_kv=[9], backend="fa3") is mended
    [(_, given)] = CALLS
    assert (given["k"].data_ptr(), given.get("page_table")) == (k.data_ptr(), None)


@pytest.mark.parametrize("causal", [False, True])
def test_fa2_is_given_alibi_in_both_directions(cpu_site, causal):
    cpu_site.fa2()
    problem = dataclasses.replace(SMALL, alibi="h", causal=causal).build("cpu")
    problem.check(problem.run(backend="fa2"))


@pytest.mark.parametrize(("backend", "backwards"), [("fa2", 2), ("fa3", 2), ("fa4", 1)])
def test_the_lses_gradient_costs_a_second_backward_only_without_the_kernels_help(
    cpu_site, backend, backwards
):
    getattr(cpu_site, backend)()
    inputs = SMALL.build("cpu").inputs

    def gradients(backend):
        out, lse = attn.attention(*inputs, return_lse=True, lse_grad=True, backend=backend)
        return torch.autograd.grad((out.sum(-1).mT * lse).sum(), inputs)

    torch.testing.assert_close(gradients(backend), gradients("math"))
    assert len(CALLS) == 1 + backwards


@pytest.mark.parametrize("window", [None, (20, 3)])
def test_with_one_split_fa3_never_sees_a_mask_that_it_would_drop(cpu_site, window):
    cpu_site.fa3()
    case = dataclasses.replace(
        SMALL, lengths_q=(1, 1), causal=window is None, window_size=window, num_splits=1
    )
    problem = case.build("cpu")
    problem.check(problem.run(backend="fa3"))
    given = CALLS[0][1]
    assert 0 <= given["window_size_right"] < given["max_seqlen_q"] - 1
    assert window is None or 0 <= given["window_size_left"] < given["max_seqlen_k"] - 1
