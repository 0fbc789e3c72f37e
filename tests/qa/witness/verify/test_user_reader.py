"""A user's own kernel, through their reader."""

import sys
from types import SimpleNamespace

import pytest
import torch

from attn_qa.witness.reading.user_reader import UserReader
from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, job, random


def into_its_arguments(Q, K, V, Out, window=9):
    Out.copy_(flash_like.fa4_forward(Q, K, V, causal=True, window_size_left=window)[0])


def forward_reader(arguments, result):
    q, k, v, out = (arguments[name] for name in ("Q", "K", "V", "Out"))
    return {"q": q, "k": k, "v": v, "out": out, "causal": True, "window_size": (arguments["window"], 0)}


@pytest.fixture
def watch(monkeypatch):
    def watched(kernel, reader, direction="forward", **options):
        monkeypatch.setitem(sys.modules, "readers", SimpleNamespace(mine=reader))
        return Watched(UserReader("readers:mine", ".", kernel, direction), "mine:attend", kernel, **options)

    return watched


def tensors():
    return random(*[(2, 30, 2, 16)] * 4)


def test_calls_are_read_once_they_have_returned(watch):
    kernel = watch(into_its_arguments, forward_reader, session=job(0))
    for window in [(), (), (), (3,)]:
        kernel(*tensors(), *window)
    assert kernel.statuses == ["verified", "repeat", "repeat", "verified"]
    assert kernel.kind == "bfloat16, causal, window"


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda Q, K, V, Out, window=9: into_its_arguments(Q, K, V, Out, 8), "out: error"),
        (lambda Q, K, V, Out, window=9: (V.zero_(), Out.zero_()), "the kernel wrote into its input: v"),
    ],
)
def test_a_fault_is_found(watch, fault, found):
    kernel = watch(fault, forward_reader)
    kernel(*tensors())
    assert (kernel.verdict.status, kernel.verdict.detail[: len(found)]) == ("wrong", found)


def test_an_option_inside_an_object_makes_a_kind_of_its_own(watch):
    def never_causal(q, k, v, config):
        return flash_like.fa4_forward(q, k, v)[0]

    def reader(arguments, result):
        return {name: arguments[name] for name in "qkv"} | {
            "out": result,
            "causal": arguments["config"].causal,
        }

    kernel = watch(never_causal, reader, session=job(0))
    for causal in [False] * 3 + [True]:
        kernel(*tensors()[:3], SimpleNamespace(causal=causal))
    assert (kernel.statuses[-2:], kernel.kind) == (["repeat", "wrong"], "bfloat16, causal")


def test_nan_in_one_late_call_is_found_and_a_second_run_leaves_the_job_its_bits(watch):
    calls = []

    def flaky(Q, K, V, Out, window=9):
        calls.append(None)
        into_its_arguments(Q, K, V, Out)
        if len(calls) == 7:
            Out[1, 20, 1, 3] = torch.nan

    kernel, arguments = watch(flaky, forward_reader, session=job(0), reruns=True), tensors()
    for _ in range(7):
        kernel(*arguments)
    assert kernel.statuses == ["verified", *["repeat"] * 5, "wrong"]
    assert "the fault is gone" in kernel.verdict.detail
    assert arguments[3].isnan().sum() == 1


def test_a_call_under_a_profiler_has_the_kind_of_its_like(watch):
    kernel = watch(into_its_arguments, forward_reader)
    kernel(*tensors())
    with torch.profiler.profile(acc_events=True):
        kernel(*(x[:, :20] for x in tensors()))
    assert (kernel.kind, kernel.verdict.detail) == ("bfloat16, causal, window", "a profiler is recording")


def test_a_reader_that_copies_hides_no_write_and_blames_none(watch):
    def copying(arguments, result):
        return forward_reader(
            {name: x if name == "window" else x.clone() for name, x in arguments.items()}, result
        )

    for function in (into_its_arguments, lambda Q, K, V, Out, window=9: (V.zero_(), Out.zero_())):
        kernel = watch(function, copying)
        kernel(*tensors())
        assert kernel.verdict.status == ("verified" if function is into_its_arguments else "wrong")


def test_offsets_need_not_start_at_zero(watch):
    options = {"cu_seqlens_q": int32(8, 20, 30), "cu_seqlens_k": int32(8, 20, 30)}

    def reader(arguments, result):
        given = {name: arguments[name] for name in ("q", "k", "v", "cu_seqlens_q")}
        return given | {"out": result[0], "qkv_format": "thd"}

    kernel = watch(flash_like.fa4_forward, reader)
    kernel(*(x[0] for x in tensors()[:3]), **options)
    assert kernel.verdict == ("verified", "")


def test_a_backward_entry_point_is_not_verified_by_its_forward_answer(watch):
    kernel = watch(into_its_arguments, forward_reader, "backward")
    kernel(*tensors())
    assert kernel.verdict == ("unverified", "the reader readers:mine gave no tensor for dout")


@pytest.mark.parametrize("left", [9, 8])
def test_backward_under_functions_of_the_score_and_the_mask(watch, left):
    q, k, v, dout = tensors()
    options = {"softcap": 1.5, "causal": True, "window_size_left": left}
    out, lse, *_ = flash_like.fa4_forward(q, k, v, **options)

    def reader(arguments, result):
        return {name: arguments[name] for name in ("q", "k", "v", "out", "dout", "lse")} | {
            "dk": result[1],
            "mask_mod": lambda batch, head, query, key: (query >= key) & (query - key <= 9),
            "score_mod": lambda score, batch, head, query, key: 1.5 * torch.tanh(score / 1.5),
        }

    kernel = watch(flash_like.fa4_backward, reader)
    kernel(q, k, v, out, dout, lse, **options)
    assert kernel.verdict.status == ("verified" if left == 9 else "wrong")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda said: said | {"is_causal": True}, "gave the unknown key is_causal; did you mean causal?"),
        (lambda said: said | {"out": None}, "gave no tensor for out"),
        (lambda said: said | {"dq": said["q"]}, "gave no tensor for dout"),
        (lambda said: None, "returned NoneType, and not a dict"),
        (lambda said: said["Q"], "raised KeyError: 'Q'"),
    ],
)
def test_a_readers_mistake_is_named(watch, change, reason):
    kernel = watch(into_its_arguments, lambda *call: change(forward_reader(*call)))
    kernel(*tensors())
    assert kernel.verdict == ("unverified", f"the reader readers:mine {reason}")
