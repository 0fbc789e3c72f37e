"""What cuDNN is told, which needs no GPU. Its results are judged with every other backend's."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn.backends.cudnn import graphs, plans, sequences, torch_op
from attn.backends.cudnn.plans import Slot
from attn.backends.cudnn.routes import Route, route
from attn.spec.call import Call, Extent, Gpu, Offsets

CPU = torch.device("cpu")


def call(extent, left=None, right=None, **changes):
    plain = Call(CPU, Gpu("H100", (9, 0)), torch.bfloat16, extent, 2, 2, 8, 8, 0.1)
    return plain._replace(**changes).fit(extent, left, right)


def launch(described, q, k, offsets, takes_prefix_sums=False):
    """The problem and operands of a packed forward, and the LSE of a kernel that writes zeros everywhere."""
    launched = []

    def execute(frontend, problem, operands, seeds):
        launched.extend((problem, operands))
        operands[Slot.LSE].zero_()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "execute", execute)
        patch.setattr(sequences, "prepare", sequences.convert)
        lse = graphs.PackedGraphs(None, takes_prefix_sums).forward(q, k, k, described, offsets)[1]
    return *launched, lse


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        (call(Extent.dense(2, 100, 100), right=0), Route.TORCH),
        (call(Extent.dense(2, 100, 37)), Route.TORCH),
        (call(Extent.dense(2, 1, 8192)), Route.TORCH),
        (call(Extent.dense(2, 128, 256), right=0), Route.DENSE),
        (call(Extent.dense(2, 256, 256), deterministic=True, needs_grad=True), Route.DENSE),
        (call(Extent.dense(2, 256, 128), right=0), Route.PACKED),
        (call(Extent.dense(2, 192, 192), needs_grad=True), Route.PACKED),
        (call(Extent.dense(2, 5, 1)), Route.PACKED),
    ],
)
def test_routes(described, expected):
    assert route(described) is expected


def test_a_decode_loop_shares_one_plan():
    problems = set()
    for keys in (513, 514, 768, 1023):
        described = call(Extent.dense(2, 1, keys))
        assert route(described) is Route.PACKED
        cache = torch.empty(2, 2, keys, 8).transpose(1, 2)
        problems.add(launch(described, torch.empty(2, 1, 2, 8), cache, None)[0])
    assert len(problems) == 1


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=9),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
)
def test_cudnn_is_shown_exactly_the_queries_that_see_a_key(pairs, right, unread):
    pairs = [*pairs, (1, 1)]
    cu_q, cu_kv = ([0, *itertools.accumulate(side)] for side in zip(*pairs, strict=True))
    offsets = Offsets.from_host(cu_q, cu_kv, CPU)
    q, k = (torch.empty(cu[-1] + 3 * unread, 2, 8) for cu in (cu_q, cu_kv))
    if unread:
        offsets = Offsets(offsets.cu_q, offsets.cu_kv, None, None, Extent.unread(len(pairs), len(q), len(k)))
    _, operands, lse = launch(call(offsets.extent, right=right), q, k, offsets)
    seeing = [
        start + row
        for start, (queries, keys) in zip(cu_q, pairs, strict=False)
        for row in range(queries)
        if keys and (right is None or row + keys - queries + right >= 0)
    ]
    spans = zip((operands[Slot.STARTS_Q] // 16).tolist(), operands[Slot.LENGTHS_Q].tolist(), strict=False)
    assert [start + row for start, length in spans for row in range(length)] == seeing
    assert torch.equal(operands[Slot.LENGTHS_Q] == 0, operands[Slot.LENGTHS_KV] == 0)
    assert lse[0].isfinite().nonzero().flatten().tolist() == seeing


@pytest.mark.parametrize("taken", [False, True])
def test_prefix_sums_go_straight_through_only_where_they_are_taken(taken):
    offsets = Offsets.from_host(range(0, 27, 3), range(0, 27, 3), CPU)
    tokens = torch.empty(24, 2, 8)
    _, operands, _ = launch(call(offsets.extent), tokens, tokens, offsets, takes_prefix_sums=taken)
    assert (operands[Slot.LENGTHS_Q] is offsets.cu_q) == taken
    assert operands[Slot.STARTS_Q][1] == (3 if taken else 48)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_gradient_that_pytorch_sees_is_laid_out_as_q_is(order):
    q = torch.empty_permuted((2, 3, 4, 8), (*order, 3))
    dout = torch.randn(2, 3, 4, 16)[..., :8]
    assert torch_op.laid_out_like(q, dout).stride() == q.stride()
    assert torch.equal(torch_op.laid_out_like(q, dout), dout)
    assert torch_op.laid_out_like(q, q).data_ptr() == q.data_ptr()


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.25, 0.999])
def test_pytorch_is_given_the_same_dropout_rate_in_other_bits(rate):
    plain, own = (torch.tensor(each, dtype=torch.float32) for each in (rate, torch_op.own_dropout_p(rate)))
    assert own.view(torch.int32) != plain.view(torch.int32)
    assert own.item() == pytest.approx(rate, rel=2e-7, abs=0)
