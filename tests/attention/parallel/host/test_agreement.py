"""All ranks run one backend, or all hear why not."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attn
from attention.parallel.trials import counted_calls, mesh
from attn.backends import BACKENDS
from attn.parallel.agreement import Agreements
from attn.parallel.peers import GroupPeers


def attend(cp, lengths=(64,), **arguments):
    x = torch.ones(sum(lengths) // cp.size, 2, 8)
    with counted_calls() as calls:
        attn.attention(x, x, x, qkv_format="thd", seqlens_q=lengths, cp=cp, **arguments)
    return {backend for backend, _ in calls}


def on_last_rank(value):
    last = dist.get_rank() == dist.get_world_size() - 1
    return mock.patch.dict(os.environ, {"ATTN_BACKENDS": value} if last else {})


def unlike_switches(value):
    cp = attn.ContextParallel(mesh())
    with on_last_rank(value):
        with pytest.raises(attn.BackendError) as raised:
            attend(cp)
        return str(raised.value), attend(cp, backend="math") if value == "math" else None


@pytest.mark.parametrize(
    ("value", "told"),
    [("math", "math, by"), ("fa3", "cannot run this call"), ("fa9", "ATTN_BACKENDS names fa9")],
)
def test_unlike_switches_are_an_error_on_every_rank(worlds, value, told):
    for message, forced in worlds[4].run(unlike_switches, value):
        assert "rank 0, 1, 2: sdpa" in message
        assert f"rank 3: {told}" in message
        assert forced == ({"math"} if value == "math" else None)


def switch_changed_later():
    cp = attn.ContextParallel()
    attend(cp)
    with on_last_rank("math"), mock.patch("warnings.warn") as warn:
        x = torch.ones(32, 2, 8)
        explained = attn.explain(x, x, x, qkv_format="thd", seqlens_q=[64], cp=cp).backend
        return attend(cp), explained, [call.args[0] for call in warn.call_args_list]


def test_an_agreement_outlasts_a_switch_changed_on_one_rank(worlds):
    warning = "the ranks agreed on sdpa before ATTN_BACKENDS=math; make a new ContextParallel"
    assert worlds[2].run(switch_changed_later) == [({"sdpa"}, "sdpa", []), ({"sdpa"}, "sdpa", [warning])]


def unlike_calls():
    rank = dist.get_rank()
    for strategy, arguments, told in (
        ("ring", {"causal": rank == 0}, "rank 0: right=0\nrank 1: right=None$"),
        ("ring", {"lengths": (8, 56) if rank else (56, 8)}, "rank 0: 2 sequences of up to 56 tokens"),
        ("all_gather" if rank else "ring", {}, "rank 0: strategy=ring\nrank 1: strategy=all_gather$"),
    ):
        with pytest.raises(ValueError, match=f"the ranks were given different calls:\n{told}"):
            attend(attn.ContextParallel(strategy=strategy), **arguments)
    with pytest.raises(attn.BackendError, match="has no softcap"):
        attend(attn.ContextParallel(), softcap=1.0, backend="sdpa")
    return attend(attn.ContextParallel())


def test_unlike_calls_are_an_error_and_leave_the_group_usable(worlds):
    assert worlds[2].run(unlike_calls) == [{"sdpa"}] * 2


def comparisons():
    cp = attn.ContextParallel()
    with (
        mock.patch.object(GroupPeers, "gather", autospec=True, side_effect=GroupPeers.gather) as gather,
        mock.patch.object(Agreements, "_agree", autospec=True, side_effect=Agreements._agree) as agree,
    ):
        for lengths in ((64,), (64,), (72, 4), (72, 4), (8, 100, 12)):
            attend(cp, lengths)
        return agree.call_count, gather.call_count


def test_ranks_compare_choices_once_for_a_kind_of_call_and_lengths_once_for_a_batch(worlds):
    assert worlds[2].run(comparisons) == [(1, 3), (1, 3)]


def unlike_lengths_later():
    cp, rank = attn.ContextParallel(), dist.get_rank()
    attend(cp, (64, 8))
    for lengths in (((72, 8), (8, 72)), ((72, 8), (8, 8))):  # of one kind, and of two
        with pytest.raises(ValueError, match="the ranks were given different calls"):
            attend(cp, lengths[rank])
    return attend(cp, (64, 8))


def test_unlike_lengths_are_an_error_after_the_first_call_too(worlds):
    assert worlds[2].run(unlike_lengths_later) == [{"sdpa"}] * 2


def one_block_refused():
    """Only the first rank of a causal ring has no block with more queries than keys."""

    def limits(call):
        return ["takes no tall blocks"] if call.extent.surplus_q > 0 else []

    with mock.patch.object(BACKENDS["sdpa"], "limits", limits):
        return attend(attn.ContextParallel(), (48,), causal=True, softmax_scale=0.123)


def test_a_backend_that_refuses_some_ranks_blocks_runs_on_none(worlds):
    assert worlds[3].run(one_block_refused) == [{"math"}] * 3
