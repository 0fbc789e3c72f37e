"""A stand-in for the cuDNN frontend's graph. The GPU suites verify real ones, which attn builds."""

from types import SimpleNamespace

import pytest
import torch

from attn_qa.witness.families import FAMILIES
from qa.witness.verify import flash_like
from qa.witness.verify.watching import Watched, int32, random

Q, K, V, DOUT = random((70, 4, 16), (90, 2, 16), (90, 2, 16), (70, 4, 16))
LENGTHS = {"cu_seqlens_q": int32(0, 40, 70), "cu_seqlens_k": int32(0, 45, 90)}
OPTIONS = {"softmax_scale": 0.25, "causal": True, "window_size_left": 9, **LENGTHS}
OUT, LSE, *_ = flash_like.fa4_forward(Q, K, V, **OPTIONS)


class Graph:
    """It is executed on buffers that hold the answers already."""

    def __init__(self, direction, node):
        self.buffers, self.outputs = {}, []
        self.watched = Watched("cudnn", f"cudnn:pygraph.{node}", lambda *_: None)
        point = SimpleNamespace(direction=direction, call=lambda execute, args, kwargs: self.watched(*args))
        self.__class__ = type("pygraph", (Graph,), {node: lambda self, *args, **kwargs: self.outputs})
        FAMILIES["cudnn"].wrap(type(self), node, point)

    def execute(self, buffers):
        pass

    def tensor(self, buffer, sizes, strides, ragged_offset=None):
        uid = len(self.buffers)
        self.buffers[uid] = buffer.flatten()
        getters = {"uid": uid, "name": "", "dim": sizes, "stride": strides, "is_virtual": False}
        methods = {f"get_{name}": (lambda value=value: value) for name, value in getters.items()}
        return SimpleNamespace(**methods, ragged_offset=ragged_offset)

    def integers(self, values):
        return self.tensor(values, [len(values), 1, 1, 1], [1, 1, 1, 1])

    def ragged(self, x):
        tokens, heads, dim = x.shape
        starts = LENGTHS["cu_seqlens_q" if tokens == len(Q) else "cu_seqlens_k"] * heads * dim
        return self.tensor(
            x, [2, heads, 64, dim], [64 * heads * dim, dim, heads * dim, 1], self.integers(starts)
        )

    def options(self):
        return {
            "attn_scale": 0.25,
            "use_padding_mask": True,
            "seq_len_q": self.integers(int32(40, 30)),
            "seq_len_kv": self.integers(int32(45, 45)),
            "diagonal_alignment": SimpleNamespace(name="BOTTOM_RIGHT"),
            "diagonal_band_left_bound": 10,
            "diagonal_band_right_bound": 0,
        }


def forward(buffers=lambda graph: graph.buffers, **changes):
    graph = Graph("forward", "sdpa")
    graph.outputs = [graph.ragged(OUT), graph.ragged(LSE.T[..., None])]
    graph.sdpa(*map(graph.ragged, (Q, K, V)), **graph.options() | changes)
    graph.execute(buffers(graph))
    return graph.watched.verdict


def test_a_ragged_graph_is_read_by_its_own_strides_and_offsets():
    assert forward() == ("verified", "")


@pytest.mark.parametrize(
    "change", [{"diagonal_band_left_bound": 9}, {"diagonal_alignment": None}, {"attn_scale": None}], ids=str
)
def test_an_answer_to_another_graph_is_wrong(change):
    assert forward(**change).status == "wrong"


def test_dropout_is_read_from_its_tuple():
    assert forward(dropout=(0.01, "a seed", "an offset")) == ("in part", "")


def test_what_cannot_be_read_is_named():
    assert forward(score_mod=print) == ("unverified", "the argument score_mod")
    assert forward(dropout=("a mask", "a scale")) == (
        "unverified",
        "dropout that is not given as a probability below 1",
    )
    assert "raw pointers" in forward(lambda graph: dict.fromkeys(graph.buffers, 4096)).detail


@pytest.mark.parametrize(("factor", "status"), [(1, "verified"), (1.1, "wrong")])
def test_backward(factor, status):
    graph = Graph("backward", "sdpa_backward")
    dq, dk, dv = flash_like.fa4_backward(Q, K, V, OUT, DOUT, LSE, **OPTIONS)
    graph.outputs = [graph.ragged(x) for x in (dq, dk * factor, dv)]
    graph.sdpa_backward(*map(graph.ragged, (Q, K, V, OUT, DOUT, LSE.T[..., None])), **graph.options())
    graph.execute(graph.buffers)
    assert graph.watched.verdict.status == status


def test_a_dense_graph_takes_its_strides_from_the_graph_and_not_from_its_buffers():
    graph, (q, k, v) = Graph("forward", "sdpa"), random(*[(2, 3, 20, 16)] * 3)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
    q, k, v, out = (graph.tensor(x, [2, 3, 20, 16], [960, 320, 16, 1]) for x in (q, k, v, out))
    graph.outputs = [out, None]
    graph.sdpa(q=q, k=k, v=v, use_causal_mask=True)
    graph.execute(graph.buffers)
    assert graph.watched.verdict == ("verified", "")
