"""Rings of more ranks than the suites start as processes. Each rank is a thread, and messages are copies."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import attn
from attn.parallel.peers import Peers
from context_parallel.trials import LONG, MANY, UNEVEN, WINDOW, judge, label, run_sharded
from support.cases import Case
from support.serving import kernel_marks
from support.target import BACKENDS

pytestmark = kernel_marks(BACKENDS[0])

DIVISIBLE = LONG + -LONG % 48
PAIRED = [
    Case("causal", (DIVISIBLE,) * 3, heads=(4, 2), causal=True),
    Case("packed-causal", (DIVISIBLE, 48, 0, 96, 48), layout="packed", causal=True),
    Case("uneven-causal", UNEVEN, layout="packed", causal=True),
    Case("uneven-full", UNEVEN, layout="packed"),
]
UNPAIRED = [
    Case("packed-many", MANY, layout="packed", causal=True),
    Case("uneven-window", UNEVEN, layout="packed", window_size=(WINDOW, 0)),
]


class Threads(Peers):
    def __init__(self, rank, size, mail):
        self.rank, self.size, self.mail = rank, size, mail
        self.most_sources = 0

    def gather(self, x):
        return x.expand(self.size, *x.shape)

    def post(self, sends, receives):
        self.most_sources = max(self.most_sources, len({peer for peer, _ in receives}))
        for peer, x in sends:
            self.mail[self.rank, peer].put(x.clone())
        # Like a network, this pairs messages in the order of posting, whichever is awaited first.
        arrived = [(x, self.mail[peer, self.rank].get(timeout=60)) for peer, x in receives]
        return [SimpleNamespace(wait=partial(deliver, *each)) for each in arrived]


def deliver(buffer, message):
    assert buffer.numel() == message.numel()
    buffer.copy_(message.view_as(buffer))


@pytest.mark.parametrize("case", PAIRED + UNPAIRED, ids=label)
@pytest.mark.parametrize("size", [6, 8])
def test_matches_one_process(size, case):
    mail = {ends: queue.SimpleQueue() for ends in itertools.permutations(range(size), 2)}
    ranks = [Threads(rank, size, mail) for rank in range(size)]

    def run(peers):
        cp = attn.ContextParallel(peers, pad=True)
        with torch.autograd.set_multithreading_enabled(False):  # a GPU has one thread for all backwards
            return run_sharded(cp, case, backend=BACKENDS[0])

    with ThreadPoolExecutor(size) as pool:
        judge(case, list(pool.map(run, ranks)))
    assert {peers.most_sources for peers in ranks} == {2 if case in PAIRED else 1}
    assert all(box.empty() for box in mail.values())
