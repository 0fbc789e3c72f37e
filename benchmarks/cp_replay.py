"""Play one rank among absent ones, and measure it. `cp_efficiency.py` is the program that uses this."""

from __future__ import annotations

import math
import os
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn.parallel.peers import GroupPeers, Message, Peers


class Posting(NamedTuple):
    """The host's microseconds for an exchange, and for each send or receive in it."""

    exchange: float = 0
    message: float = 0

    def charge(self, messages: int) -> None:
        end = time.perf_counter() + (self.exchange + messages * self.message) / 1e6
        while time.perf_counter() < end:
            pass

    @staticmethod
    def measure() -> Posting:
        """One NCCL rank sends small messages to itself. A line through the medians gives both costs."""
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=0)
        assert dist.group.WORLD is not None
        peers, counts = GroupPeers(dist.group.WORLD), (2, 4, 8, 16, 32)

        def microseconds(count: int) -> float:
            tensors = torch.zeros(2, count // 2, 64, 16, 128, dtype=torch.bfloat16, device="cuda")
            sends, receives = ([(0, x) for x in side] for side in tensors)
            samples = []
            for _ in range(100):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for work in peers.post(sends, receives):
                    work.wait()
                samples.append(time.perf_counter() - start)
            return statistics.median(samples) * 1e6

        line = statistics.linear_regression(counts, [microseconds(count) for count in counts])
        torch.cuda.synchronize()
        dist.destroy_process_group()
        return Posting(max(line.intercept, 0), max(line.slope, 0))


class Stock:
    """Random numbers to receive. Slices take turns, or the GPU's cache would spare a kernel its reads."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._next = values, 0

    def take(self, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        start = self._next if self._next + size <= self._values.numel() else 0
        self._next = start + size + -size % 256
        return self._values[start : start + size].view(shape)


class Replay(Peers):
    """Transfers cost only their posting. It receives slices of `stock`, or else newly allocated zeros."""

    def __init__(
        self, rank: int, size: int, stock: Stock | None = None, posting: Posting | None = None
    ) -> None:
        self.rank, self.size, self._stock, self._posting = rank, size, stock, posting or Posting()

    def gather(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:  # the ranks' agreement on a backend
            return x.expand(self.size, *x.shape)
        self._posting.charge(1)
        return self.buffer((self.size, *x.shape), x.contiguous())

    def all_to_all(self, x: Tensor) -> Tensor:
        self._posting.charge(1)
        return self.buffer(x.shape, x.contiguous())

    def buffer(self, shape: Sequence[int], like: Tensor) -> Tensor:
        if self._stock is None or like.dtype != torch.bfloat16:
            return like.new_zeros(shape)
        return self._stock.take(shape)

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        self._posting.charge(len(sends) + len(receives))
        return []


class Metered(Peers):
    """Counts the bytes that `peers` receives from other ranks, and the messages that it sends or receives."""

    def __init__(self, peers: Peers) -> None:
        self.rank, self.size, self._peers = peers.rank, peers.size, peers
        self.nbytes = self.messages = 0

    def gather(self, x: Tensor) -> Tensor:
        self.nbytes, self.messages = self.nbytes + x.nbytes * (self.size - 1), self.messages + 1
        return self._peers.gather(x)

    def all_to_all(self, x: Tensor) -> Tensor:
        self.nbytes, self.messages = self.nbytes + x.nbytes // self.size * (self.size - 1), self.messages + 1
        return self._peers.all_to_all(x)

    def buffer(self, shape: Sequence[int], like: Tensor) -> Tensor:
        x = self._peers.buffer(shape, like)
        self.nbytes += x.nbytes
        return x

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        self.messages += len(sends) + len(receives)
        return self._peers.post(sends, receives)


def time_second_run(call: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Milliseconds on the device and on the host. As in training, nothing waits between the two runs.

    So the first lets the host get ahead if it can, and a host that cannot keep up shows in the second.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2) if device.type == "cuda"]
    call()
    if events:
        events[0].record()
    start = time.perf_counter()
    call()
    host = (time.perf_counter() - start) * 1000
    if not events:
        return host, host
    events[1].record()
    torch.cuda.synchronize()
    return events[0].elapsed_time(events[1]), host


class LiveBytes(TorchDispatchMode):
    """The peak size of the tensors made within it. A CPU's allocator keeps no such count."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view:
            given, made = (
                {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)}
                for tree in ((args, kwargs), result)
            )
            self._live.update(made - given)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """What `call` allocates beyond its inputs, results and buffers in flight included."""
    if device.type != "cuda":
        with LiveBytes() as live:
            call()
        return int(live.peak)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
