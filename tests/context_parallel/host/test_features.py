"""Calls that only the `math` backend serves on a CPU, and the edges of the ring."""

from unittest import mock

import pytest
import torch

import attn
from attn.execution import kernels
from attn.parallel import lanes
from attn.parallel.peers import GroupPeers, Peers
from context_parallel.trials import STRATEGIES, check, judge, parallel, run_sharded
from support.cases import Case


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_values_narrower_than_keys(worlds, strategy):
    check(worlds[2], "math", strategy, Case("narrow", (24,), dims=(24, 16), causal=True))


@pytest.mark.parametrize("lengths", [(1,), (0, 0)], ids=["one-token", "no-tokens"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_that_hold_no_real_token(worlds, strategy, lengths):
    case = Case("uneven", lengths, layout="packed", heads=(4, 4), causal=True)
    judge(case, worlds[4].run(run_padded, strategy, case))


def run_padded(strategy, case):
    return run_sharded(parallel(strategy, pad=True), case)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_takes_any_length(strategy):
    case = Case("alone", (7, 7), window_size=(2, 1))
    cp = attn.ContextParallel(Peers(), strategy)
    case.build("cpu").check(run_sharded(cp, case))


def slopes_with_dropout(strategy):
    """The loss's slope along a random direction, from backward and from two more forward passes."""
    cp = parallel(strategy)
    torch.manual_seed(cp.rank)
    inputs, direction = torch.randn(2, 3, 1, 8, 4, 4, dtype=torch.float64)

    def loss(x, dropout_p=0.4):
        torch.manual_seed(100 + cp.rank)
        return attn.attention(*x, causal=True, dropout_p=dropout_p, cp=cp).sin().sum()

    assert loss(inputs) != loss(inputs, 0.0)
    measured = (loss(inputs + 1e-6 * direction) - loss(inputs - 1e-6 * direction)) / 2e-6
    (gradient,) = torch.autograd.grad(loss(inputs.requires_grad_()), inputs)
    return torch.stack([(gradient * direction).sum(), measured])


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_backward_repeats_each_blocks_dropout(worlds, strategy, size):
    derived, measured = sum(worlds[size].run(slopes_with_dropout, strategy)).tolist()
    assert derived == pytest.approx(measured, rel=1e-6)


def order_of_events():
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
        run_sharded(parallel("ring"), Case("causal", (24,), causal=True))
    return "".join(events)


def test_transfers_start_before_a_block_and_are_awaited_after_it(worlds):
    forward = "(F)(F)F"
    backward = "(B)" + "(B()" + "B)()"  # the second block's gradients travel during the third
    assert worlds[3].run(order_of_events) == [forward + backward] * 3


def on_staged_streams(case):
    with (
        mock.patch.object(lanes, "home_stream", return_value=mock.MagicMock()),
        mock.patch.object(lanes, "_lanes", return_value=(mock.MagicMock(), mock.MagicMock())),
    ):
        return run_sharded(parallel("ring"), case)


@pytest.mark.parametrize("window", [None, (2, 0), (9, 5)])
def test_exchanges_still_match_when_results_are_taken_a_step_late(worlds, window):
    """That is their order on a GPU. A short window leaves idle steps, which differ from rank to rank."""
    case = Case("late", (32, 8), layout="packed", window_size=window)
    judge(case, worlds[4].run(on_staged_streams, case))


COMPILED = Case("compiled", (24,), causal=True)


def compiled():
    cp = parallel("ring")

    def layer(q, k, v, **arguments):
        return attn.attention(cp.shard(cp.unshard(q * 2)) / 2, k, v, **arguments)

    return run_sharded(cp, COMPILED, torch.compile(layer, backend="eager"))


def test_a_compiled_model_calls_it_outside_the_graph(worlds):
    judge(COMPILED, worlds[2].run(compiled))
