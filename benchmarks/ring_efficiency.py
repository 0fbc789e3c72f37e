"""Replay each rank of a causal ring on one device, and compare it with its share of the unsharded call.

Everything that a rank does is timed, forward and backward, except the transfers: this is compute
efficiency, and leaves out the network. Also measures a rank's peak memory as the ring grows.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import Work
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn
from attn.execution import kernels
from attn.parallel import merge
from attn.parallel.peers import Message, Peers

FORMAT = 1
TARGETS = {"dense": 0.9, "packed": 0.8}
# The packed batch of `attn bench`, stretched to the ring's length.
DOCUMENTS = (4096, 1000, 0, 3096, 8192)
# Buffers that take turns, four for each source. If two parts of one merge shared a buffer, the GPU's cache
# would spare it a read.
_STOCK = 4 * merge.DEPTH
say = partial(print, flush=True)


class Replay(Peers):
    """One rank among absent ones. It receives slices of `stock` at no cost, or else newly allocated zeros."""

    def __init__(self, rank: int, size: int, stock: Tensor | None = None) -> None:
        self.rank, self.size, self._stock = rank, size, stock
        self.messages = 0  # sent and received so far
        self._turn = count()
        self._buffer = cache(self._cut_buffer)

    def _cut_buffer(self, number: int, shape: Sequence[int]) -> Tensor:
        assert self._stock is not None
        return self._stock[number, : math.prod(shape)].view(shape)

    def gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)

    def buffer(self, shape: Sequence[int], like: Tensor) -> Tensor:
        if self._stock is None:
            return like.new_zeros(shape)
        return self._buffer(next(self._turn) % _STOCK, shape)

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        self.messages += len(sends) + len(receives)
        return []


class Workload:
    def __init__(self, options: argparse.Namespace, ranks: int, packed: bool) -> None:
        self.options, self.ranks = options, ranks
        self.device = torch.device(options.device)
        self.lengths = document_lengths(ranks, options.tokens, options.documents) if packed else None

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def step(self, tokens: int) -> Callable[[attn.ContextParallel | None], object]:
        """Forward and backward over `tokens`: a shard if it is given a ring, or else everything."""
        options = self.options
        shape = (1, tokens) if self.lengths is None else (tokens,)
        dout = self.random(*shape, options.heads, options.dim)
        heads = (options.heads, options.kv_heads, options.kv_heads)
        inputs = [self.random(*shape, each, options.dim).requires_grad_() for each in heads]
        arguments: dict[str, Any] = {"causal": True, "backend": options.backend}
        if self.lengths is not None:
            arguments.update(
                qkv_format="thd", packing=attn.Packing(seqlens_q=self.lengths, device=self.device)
            )

        def run(cp: attn.ContextParallel | None) -> object:
            return torch.autograd.grad(attn.attention(*inputs, cp=cp, **arguments), inputs, dout)

        return run


def ring_of(peers: Replay) -> attn.ContextParallel:
    return attn.ContextParallel(peers)  # type: ignore[arg-type]


def document_lengths(ranks: int, tokens: int, shares: Sequence[int] = DOCUMENTS) -> list[int]:
    total, multiple = ranks * tokens, 2 * ranks
    lengths = [share * total // sum(shares) // multiple * multiple for share in shares[:-1]]
    return [*lengths, total - sum(lengths)]


def time_in_turn(calls: Sequence[Callable[[], object]], device: torch.device) -> list[tuple[float, float]]:
    """Each call's milliseconds on the device and on the host. As in training, nothing waits between them."""
    on_gpu = device.type == "cuda"
    events, clocks = [], []
    for call in (*calls, None):
        if on_gpu:
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()
        clocks.append(time.perf_counter() * 1000)
        if call:
            call()
    host = [clocks[i + 1] - clocks[i] for i in range(len(calls))]
    if not on_gpu:
        return list(zip(host, host, strict=True))
    torch.cuda.synchronize()
    return [(events[i].elapsed_time(events[i + 1]), host[i]) for i in range(len(calls))]


def efficiency(work: Workload) -> tuple[dict[str, Any], Callable[[], object]]:
    """The figures, and the slowest rank's replay."""
    options = work.options
    whole, shard = work.step(work.ranks * options.tokens), work.step(options.tokens)
    stock = work.random(_STOCK, 2 * options.tokens * options.kv_heads * options.dim)
    peers = [Replay(rank, work.ranks, stock) for rank in range(work.ranks)]
    calls = [partial(whole, None), *(partial(shard, ring_of(each)) for each in peers)]
    time_in_turn(calls, work.device)  # compiles, plans and fills the allocator
    messages = [each.messages for each in peers]
    rounds = []
    for number in range(options.repeats):
        # The unsharded call leaves the GPU at its power limit, so the ranks take each place after it in
        # turn. Each runs twice from an idle GPU and the second counts, so a host that cannot keep up shows.
        first = 1 + number % work.ranks
        turns = [calls[0], *calls[first:], *calls[1:first]]
        times = {call: time_in_turn([call, call], work.device)[1] for call in turns}
        rounds.append([times[call] for call in calls])
    unsharded, *ranks = (statistics.median(ms for ms, _ in samples) for samples in zip(*rounds, strict=True))
    slowest = ranks.index(max(ranks))
    return {
        "lengths": work.lengths,
        "unsharded_ms": unsharded,
        "ideal_ms": unsharded / work.ranks,
        "rank_ms": ranks,
        "rank_messages": messages,
        "slowest_rank": slowest,
        "slowest_host_ms": statistics.median(samples[1 + slowest][1] for samples in rounds),
        "efficiency": unsharded / work.ranks / ranks[slowest],
    }, calls[1 + slowest]


def breakdown(call: Callable[[], object], device: torch.device) -> dict[str, Any]:
    """Where a rank's time goes: its blocks' kernel calls by themselves, and then each GPU kernel."""
    with (
        mock.patch.object(kernels, "forward", wraps=kernels.forward) as forward,
        mock.patch.object(kernels, "backward", wraps=kernels.backward) as backward,
    ):
        call()

    def blocks_alone() -> None:
        for function, seen in ((kernels.forward, forward), (kernels.backward, backward)):
            for block in seen.call_args_list:
                function(*block.args)

    with torch.no_grad():
        alone = statistics.median(ms for ms, _ in time_in_turn([blocks_alone] * 4, device)[1:])
    times: Counter[str] = Counter()
    if device.type == "cuda":
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
        ) as profile:
            call()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            if event.self_device_time_total:
                times[event.key[:100]] += event.self_device_time_total / 1000
    backend = forward.call_args.args[0]
    return {
        "backend": backend.name,
        "backend_version": backend.status.version,
        "blocks": forward.call_count,
        "blocks_alone_ms": alone,
        "kernel_ms": dict(times.most_common()),
    }


class LiveBytes(TorchDispatchMode):
    """The peak size of the tensors made within it. A CPU's allocator keeps no such count."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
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


def memory(work: Workload) -> dict[str, Any]:
    """The greatest peak of the first, middle and last ranks, whose blocks differ the most."""
    options = work.options
    shard = work.step(options.tokens)
    rings = [ring_of(Replay(rank, work.ranks)) for rank in {0, work.ranks // 2, work.ranks - 1}]
    peak = max(peak_bytes(partial(shard, cp), work.device) for cp in rings)
    shard_bytes = options.tokens * (options.heads + 2 * options.kv_heads) * options.dim * 2
    return {"ranks": work.ranks, "peak_bytes": peak, "shards": peak / shard_bytes}


def parse() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--backend", help="for the ring and the unsharded call; by default attn chooses")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="where to run")
    parser.add_argument("--ranks", type=positive, default=8, help="in the timed ring")
    parser.add_argument("--tokens", type=positive, default=8192, help="on each rank")
    parser.add_argument("--heads", type=positive, default=16, help="of the queries")
    parser.add_argument("--kv-heads", type=positive, help="of the keys and values, if fewer")
    parser.add_argument("--dim", type=positive, default=128, help="of each head")
    parser.add_argument(
        "--documents",
        type=positive,
        nargs="+",
        default=DOCUMENTS,
        help="relative lengths in the packed batch",
    )
    parser.add_argument(
        "--repeats", type=positive, default=48, help="rounds; a multiple of the ranks is fairest"
    )
    parser.add_argument(
        "--memory-ranks",
        type=positive,
        nargs="*",
        default=[1, 2, 4, 8, 16, 32, 64, 128],
        help="rings to measure",
    )
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    options = parser.parse_args()
    options.kv_heads = options.kv_heads or options.heads
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible; rehearse with --device cpu --tokens 64")
    return options


def measure(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Prints each part's figures as it finishes, and yields them under their layout's name."""
    slowest = {}
    for name, target in TARGETS.items():
        say(f"{name}: timing; a first run may compile kernels")
        timed, slowest[name] = efficiency(Workload(options, options.ranks, name == "packed"))
        say(f"  compute efficiency {timed['efficiency']:.1%} (target {target:.0%})")
        say(f"  ideal {timed['ideal_ms']:.2f} ms; ranks {' '.join(f'{ms:.2f}' for ms in timed['rank_ms'])}")
        say(f"  the slowest rank's host takes {timed['slowest_host_ms']:.2f} ms")
        say(f"  left out: up to {max(timed['rank_messages'])} sends and receives on a rank")
        yield name, {"target": target, **timed}
    for name in TARGETS:
        rows = [memory(Workload(options, ranks, name == "packed")) for ranks in options.memory_ranks]
        for row in rows:
            size = f"{row['peak_bytes'] / 2**20:.1f} MiB, {row['shards']:.2f} times its q, k and v"
            say(f"{name}, {row['ranks']} ranks: a rank's peak memory is {size}")
        yield name, {"memory": rows}
    for name in TARGETS:  # last, since launches stay slower once the profiler has been used
        parts = breakdown(slowest[name], torch.device(options.device))
        blocks = f"{parts['blocks']} blocks alone take {parts['blocks_alone_ms']:.2f} ms"
        say(f"{name}, slowest rank: its {blocks} on {parts['backend']} {parts['backend_version']}")
        for kernel, ms in parts["kernel_ms"].items():
            say(f"  {ms:8.3f} ms  {kernel}")
        yield name, {"breakdown": parts}


def main() -> None:
    options = parse()
    torch.manual_seed(0)
    # A model wakes autograd's thread once for all its layers, where each replay would wake it again.
    torch.autograd.set_multithreading_enabled(False)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    settings = {name: value for name, value in vars(options).items() if name != "json"}
    result: dict[str, Any] = {"version": FORMAT, "hardware": hardware, "torch": torch.__version__, **settings}
    say(f"{options.ranks} ranks of {options.tokens} tokens, replayed on {hardware}")
    try:
        for name, figures in measure(options):
            result.setdefault(name, {}).update(figures)
            if options.json:  # each time, so that a run which is cut short keeps what it measured
                options.json.parent.mkdir(parents=True, exist_ok=True)
                options.json.write_text(json.dumps(result, indent=2) + "\n")
    except (attn.BackendError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
