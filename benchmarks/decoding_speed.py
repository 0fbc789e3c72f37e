"""Decoding in a CUDA graph: attn beside FA3, FA4, FlashInfer, and the time to read the live keys once.

    python benchmarks/decoding_speed.py --seed 1

A graph holds up to eight layers, each with a cache of its own, and the GPU's L2 cache is emptied before each
replay. A library with several ways counts with its fastest. Every way must first agree with FA3.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from decoding_batches import MODELS, MOST_CACHE_BYTES, Batch, draw
from decoding_contenders import LIBRARIES, Layer, Step
from torch import Tensor

import attn

Layers = list[tuple[Tensor, Tensor, Tensor]]  # each one's q, k and v
LARGE_BYTES = 2**28  # of live keys and values
_OPTIONAL = ("fa4", "flashinfer")
_MOST_LAYERS = 8
_READ = 8192  # elements for each program
_DISAGREEMENT = 0.02  # of the output's norm; rounding gives about a tenth of that


@triton.jit
def _read(memory, never, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(memory + tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT))
    tl.store(never + tl.zeros((COUNT,), tl.int32), values, values == 1000)  # so that the load stays


def read_once(memory: Tensor, size: int) -> None:
    _read[(math.ceil(size / 2 / _READ),)](memory, memory, _READ)


def build(batch: Batch, memory: Tensor) -> tuple[Step, Layers]:
    heads, key_heads, dim = MODELS[batch.model]
    count = min(
        _MOST_LAYERS, memory.nbytes // batch.cache_bytes, math.ceil(8 * LARGE_BYTES / batch.live_bytes)
    )
    caches = memory[: count * batch.cache_bytes // 2].view(count, 2, *batch.cache_rows, key_heads, dim)
    q = torch.randn(count, len(batch.lengths), batch.queries, heads, dim, dtype=memory.dtype, device="cuda")
    lengths, table = torch.tensor(batch.lengths, dtype=torch.int32, device="cuda"), None
    if batch.page_size:
        in_use = torch.arange(0, batch.room, batch.page_size, device="cuda") < lengths[:, None]
        table = torch.zeros_like(in_use, dtype=torch.int32)
        table[in_use] = torch.randperm(batch.cache_rows[0], dtype=torch.int32, device="cuda")
    return Step(batch, lengths, table), [(q[layer], *caches[layer]) for layer in range(count)]  # type: ignore[misc]


def captured(calls: list[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def graph_of(layer: Layer, layers: Layers, expected: Tensor) -> torch.cuda.CUDAGraph:
    error = float((layer(*layers[0]).float() - expected).norm() / expected.norm())
    if not error < _DISAGREEMENT:
        raise ValueError(f"its output is {error:.1%} off FA3's")
    return captured([functools.partial(layer, *tensors) for tensors in layers])


def microseconds(graphs: list[torch.cuda.CUDAGraph], memory: Tensor, rounds: int) -> list[float]:
    """Each graph's median, in turning order."""
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    for graph in graphs:
        graph.replay()
    for number in range(rounds):
        for turn in range(len(graphs)):
            index = (number + turn) % len(graphs)
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            read_once(memory[-LARGE_BYTES:], 2 * LARGE_BYTES)  # It also lets the host get ahead.
            start.record()
            graphs[index].replay()
            stop.record()
            events[index].append((start, stop))
    torch.cuda.synchronize()
    return [1000 * statistics.median(start.elapsed_time(stop) for start, stop in each) for each in events]


def measure(batch: Batch, memory: Tensor, libraries: list[str], rounds: int) -> tuple[str, dict[str, float]]:
    """attn's backend, and the microseconds of a layer by library."""
    step, layers = build(batch, memory)
    expected = LIBRARIES["fa3"](step)[0](*layers[0]).float()
    names, graphs, ways = [], [], []  # A graph needs its way's workspace.
    for name in libraries:
        try:
            ways.append(LIBRARIES[name](step))
            its_graphs = [graph_of(layer, layers, expected) for layer in ways[-1]]
        except Exception as error:
            if name in ("attn", "fa3"):
                raise
            print(f"{name} is left out of the next batch: {error!r:.200}")
            continue
        names += [name] * len(its_graphs)
        graphs += its_graphs
    read_once(memory, batch.live_bytes)
    names.append("reading")
    graphs.append(captured([functools.partial(read_once, k, batch.live_bytes) for _, k, _ in layers]))
    times: dict[str, float] = {}
    for name, time in zip(names, microseconds(graphs, memory, rounds), strict=True):
        times[name] = min(times.get(name, math.inf), time / len(layers))
    chosen = attn.explain(*layers[0], seqlens_kv=step.lengths, block_table=step.table, causal=True)
    return str(chosen.backend), times


def ratios(batch: Batch, times: dict[str, float]) -> Iterator[tuple[str, float]]:
    others = {name: time for name, time in times.items() if name not in ("attn", "reading")}
    yield "the fastest other library", times["attn"] / min(others.values())
    for name, time in others.items():
        yield name, times["attn"] / time
    if batch.live_bytes >= LARGE_BYTES:
        yield "reading once, on large batches", times["attn"] / times["reading"]


def run(seed: int, queries: int, memory: Tensor, options: argparse.Namespace) -> None:
    found: dict[str, list[tuple[float, str]]] = {}
    for batch in draw(seed, options.repeats, queries):
        if batch.model not in options.models:
            continue
        backend, times = measure(
            batch, memory, ["attn", "fa3", "fa3, planned", *options.others], options.rounds
        )
        figures = "; ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{batch} ({batch.live_bytes / 2**20:.0f} MiB, on {backend}): {figures} us", flush=True)
        for against, ratio in ratios(batch, times):
            found.setdefault(against, []).append((ratio, str(batch)))
        torch.cuda.empty_cache()
    print(f"\n{torch.cuda.get_device_name()}, seed {seed}, queries in a row: {queries}\n")
    print("| attn's time over | Batches | Geometric mean | Worst | On |\n| --- | --- | --- | --- | --- |")
    for against, each in found.items():
        mean, (worst, name) = statistics.geometric_mean(ratio for ratio, _ in each), max(each)
        print(f"| {against} | {len(each)} | {mean:.3f} | {worst:.3f} | {name} |", flush=True)


def random_memory() -> Tensor:
    """Room for the caches, and after them for what empties the L2 cache."""
    return torch.randn(MOST_CACHE_BYTES + LARGE_BYTES, dtype=torch.bfloat16, device="cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, nargs="+", default=[1])
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 4], help="in each row")
    parser.add_argument("--repeats", type=int, default=2, help="batches of each model, spread and layout")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--others", nargs="*", choices=_OPTIONAL, default=_OPTIONAL)
    options = parser.parse_args()
    with torch.cuda.stream(torch.cuda.Stream()):  # The default one cannot be captured.
        memory = random_memory()
        for queries, seed in itertools.product(options.queries, options.seed):
            torch.manual_seed(seed)
            run(seed, queries, memory, options)


if __name__ == "__main__":
    main()
