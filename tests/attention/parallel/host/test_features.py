"""Calls that only the `math` backend serves on a CPU, and the edges of the ring."""

from unittest import mock

import pytest
import torch

import attn
from attention.parallel.trials import STRATEGIES, ZIGZAG, check, counted_calls, judge, parallel, run_sharded
from attn.execution import kernels
from attn.parallel.peers import GroupPeers, Peers
from support.cases import Case


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_values_narrower_than_keys(worlds, strategy):
    check(
        worlds[2],
        "math",
        strategy,
        Case(
            "narrow",
            (24,),
            layout="packed" if strategy == "documents" else "dense",
            dims=(24, 16),
            causal=True,
        ),
    )


@pytest.mark.parametrize("lengths", [(1,), (0, 0)], ids=["one-token", "no-tokens"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_that_hold_no_real_token(worlds, strategy, lengths):
    case = Case("uneven", lengths, layout="packed", heads=(4, 4), causal=True)
    judge(case, worlds[4].run(run_padded, strategy, case), strategy)


@pytest.mark.parametrize("window", [None, (-1, 0), (3, 2)], ids=str)
def test_a_ring_shares_many_documents_among_several_calls(worlds, window):
    lengths = tuple(4 * (1 + number % 3) for number in range(70))
    check(worlds[2], "sdpa", "ring", Case("many", lengths, layout="packed", window_size=window))


def run_padded(strategy, case):
    return run_sharded(parallel(strategy, pad=True), case)


@pytest.mark.parametrize("strategy", ZIGZAG)
def test_one_rank_takes_any_length(strategy):
    case = Case("alone", (7, 7), window_size=(2, 1))
    cp = attn.ContextParallel(Peers(), strategy)
    case.build("cpu").check(run_sharded(cp, case))


def slopes_with_dropout(strategy):
    """The loss's slope along a random direction, from backward and from two more forward passes."""
    cp = parallel(strategy)
    torch.manual_seed(cp.rank)
    inputs, direction = torch.randn(2, 3, 1, 8, 4, 4, dtype=torch.float64)
    arguments = {}
    if strategy == "documents":
        inputs, direction = inputs[:, 0], direction[:, 0]
        arguments = {"qkv_format": "thd", "seqlens_q": [8 * cp.size - 3, 3], "window_size": (9, 0)}

    def loss(x, dropout_p=0.4):
        torch.manual_seed(100 + cp.rank)
        return attn.attention(*x, causal=True, dropout_p=dropout_p, cp=cp, **arguments).sin().sum()

    assert loss(inputs) != loss(inputs, 0.0)
    measured = (loss(inputs + 1e-6 * direction) - loss(inputs - 1e-6 * direction)) / 2e-6
    (gradient,) = torch.autograd.grad(loss(inputs.requires_grad_()), inputs)
    return torch.stack([(gradient * direction).sum(), measured])


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_backward_repeats_each_blocks_dropout(worlds, strategy, size):
    derived, measured = sum(worlds[size].run(slopes_with_dropout, strategy)).tolist()
    assert derived == pytest.approx(measured, rel=1e-6)


def order_of_events(strategy, case):
    events = []
    exchange = GroupPeers.exchange

    def noted_exchange(*arguments):
        events.append("(")
        wait = exchange(*arguments)
        return lambda: events.append(")") or wait()

    def noted(name, letter):
        function = getattr(kernels, name)
        return mock.patch.object(kernels, name, lambda *given: events.append(letter) or function(*given))

    with (
        mock.patch.object(GroupPeers, "exchange", noted_exchange),
        noted("forward", "F"),
        noted("backward", "B"),
    ):
        run_sharded(parallel(strategy), case)
    return "".join(events)


def test_transfers_start_before_a_block_and_are_awaited_after_it(worlds):
    forward = "(F)(F)F"
    backward = "(B)(B)" + "B()()"  # a step's results are taken once the next step has been launched
    assert (
        worlds[3].run(order_of_events, "ring", Case("causal", (24,), causal=True)) == [forward + backward] * 3
    )


def test_documents_fetch_during_one_call_and_make_one_more(worlds):
    case = Case("long", (96,), layout="packed")
    assert worlds[3].run(order_of_events, "documents", case) == ["(F)F" + "(B)B()"] * 3


def test_documents_that_stay_whole_need_one_call_and_no_message():
    class Silent(Peers):
        size = 4

        def gather(self, x):
            return x.expand(4, *x.shape)

    x = torch.ones(10, 1, 8, requires_grad=True)
    with counted_calls() as calls:  # `Peers.post` raises
        cp = attn.ContextParallel(Silent(), "documents")
        attn.attention(x, x, x, qkv_format="thd", seqlens_q=[5] * 8, causal=True, cp=cp).sum().backward()
    assert list(calls.values()) == [1, 1]


COMPILED = Case("compiled", (24,), causal=True)


def compiled():
    cp = parallel("ring")

    def layer(q, k, v, **arguments):
        return attn.attention(cp.shard(cp.unshard(q * 2)) / 2, k, v, **arguments)

    return run_sharded(cp, COMPILED, torch.compile(layer, backend="eager"))


def test_a_compiled_model_calls_it_outside_the_graph(worlds):
    judge(COMPILED, worlds[2].run(compiled))
