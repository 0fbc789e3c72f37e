"""A batch is planned once, and its later layers cost the host little."""

import collections
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn
from attention.parallel.trials import STRATEGIES, counted_calls
from attn.backends import BACKENDS
from attn.parallel import context, documents
from attn.parallel.peers import Peers


class Replayed(Peers):
    """The first of four ranks. What it receives is zero."""

    size = 4

    def gather(self, x):
        return x.expand(4, *x.shape)

    def buffer(self, shape, like):
        return like.new_zeros(shape)

    def post(self, sends, receives):
        return []


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.counts[function] += 1
        return function(*arguments, **options or {})


def layer(cp, lengths, **arguments):
    """Forward and backward, to be called."""
    packing = attn.Packing(seqlens_q=lengths)
    x = torch.ones(sum(lengths), 4, 8)
    x = (x if cp is None else cp.shard(x, packing)).requires_grad_()
    arguments |= {"qkv_format": "thd", "packing": packing, "causal": True, "cp": cp}
    return lambda: torch.autograd.grad(attn.attention(x, x, x, **arguments), x, x)


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def test_a_rank_that_sends_nothing_runs_the_operators_of_a_plain_call():
    counts = []
    for run in (layer(attn.ContextParallel(Replayed(), "documents"), [5] * 8), layer(None, [5] * 2)):
        run()
        with Operators() as operators:
            run()
        counts.append(operators.counts)
    assert counts[0] == counts[1] != {}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_later_layers_describe_nothing_again(strategy):
    cp = attn.ContextParallel(Replayed(), strategy)
    layer(cp, [64, 8])()
    with spy(context, "describe") as describe, spy(BACKENDS["sdpa"], "refusals") as refusals:
        layer(cp, [64, 8])()
    assert (describe.call_count, refusals.call_count) == (0, 0)


def test_shards_and_layers_of_all_kinds_share_one_deal():
    cp = attn.ContextParallel(Replayed(), "documents")
    with spy(documents, "balance") as balance:
        for window in (None, (5, 0)):
            layer(cp, [64, 8], window_size=window)()
    assert balance.call_count == 1


def test_the_last_32_plans_are_kept():
    cp = attn.ContextParallel(Replayed(), "documents")
    layers = [layer(cp, [length] * 4) for length in range(1, 34)]
    for run in layers:
        run()
    with spy(context, "describe") as describe:
        layers[1]()
        assert describe.call_count == 0
        layers[0]()
        assert describe.call_count == 1


def test_a_plan_follows_pytorchs_deterministic_mode():
    run = layer(attn.ContextParallel(Replayed(), "documents"), [5] * 4, backend="math")
    run()
    torch.use_deterministic_algorithms(True)
    try:
        with spy(BACKENDS["math"], "backward") as backward:
            run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert backward.call_args.args[5].deterministic


def test_an_earlier_batch_follows_the_ranks_later_agreement():
    """Another rank may have dropped the earlier plan, and would take the later backend."""

    def limits(call):
        return ["takes up to 40 queries"] if call.extent.max_q > 40 else []

    cp, used = attn.ContextParallel(Replayed(), "documents"), []
    with mock.patch.object(BACKENDS["sdpa"], "limits", limits):
        for length in (33, 50, 33):
            with counted_calls() as calls:
                layer(cp, [length] * 4)()
            used += {backend for backend, _ in calls}
    assert used == ["sdpa", "math", "math"]
