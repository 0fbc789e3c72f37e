"""A user's own kernel, through their reader."""

import sys
from types import SimpleNamespace

import pytest
import torch

from attn_qa.witness.reading.user_reader import UserReader
from witness.verify import flash_like
from witness.verify.watching import Watched, random


def into_its_arguments(Q, K, V, Out, window=9):
    Out.copy_(flash_like.fa4_forward(Q, K, V, causal=True, window_size_left=window)[0])


def forward_reader(arguments, result):
    q, k, v, out = (arguments[name] for name in ("Q", "K", "V", "Out"))
    return {"q": q, "k": k, "v": v, "out": out, "causal": True, "window_size": (arguments["window"], 0)}


@pytest.fixture
def watch(monkeypatch):
    def watched(kernel, reader):
        monkeypatch.setitem(sys.modules, "readers", SimpleNamespace(mine=reader))
        return Watched(UserReader("readers:mine", ".", kernel), "mine:attend", kernel)

    return watched


def tensors():
    return random(*[(2, 30, 2, 16)] * 4)


def test_the_first_calls_of_each_configuration_are_read_once_they_have_returned(watch):
    kernel = watch(into_its_arguments, forward_reader)
    for window in [(), (), (), (), (3,)]:
        kernel(*tensors(), *window)
    assert kernel.statuses == ["verified"] * 3 + ["repeat", "verified"]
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
