"""Ranks as threads of this process, whose messages are copies."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import torch

from attn.parallel.peers import Peers


class Threads(Peers):
    def __init__(self, rank, size, mail):
        self.rank, self.size, self.mail = rank, size, mail

    def gather(self, x):
        return x.expand(self.size, *x.shape)

    def post(self, sends, receives):
        for peer, x in sends:  # through the host, since each thread has streams of its own
            self.mail[self.rank, peer].put(x.to("cpu", copy=True))
        # Like a network, this pairs messages in the order of posting, whichever is awaited first.
        arrived = [(x, self.mail[peer, self.rank].get(timeout=60)) for peer, x in receives]
        return [SimpleNamespace(wait=partial(_deliver, *each)) for each in arrived]


def _deliver(buffer, message):
    assert buffer.shape == message.shape
    buffer.copy_(message)


def run(size, function):
    """Each rank's `function(peers)`."""
    mail = {ends: queue.SimpleQueue() for ends in itertools.permutations(range(size), 2)}

    def on_rank(rank):
        with torch.autograd.set_multithreading_enabled(False):  # a GPU has one thread for all backwards
            return function(Threads(rank, size, mail))

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(on_rank, range(size)))
    assert all(box.empty() for box in mail.values())
    return results
