"""Compare each rank of a causal context-parallel call with its share of the unsharded call.

By itself it replays every rank on one device, forward and backward. It charges the host's time to post each
transfer, and leaves out the network. Under torchrun each process is one rank, and the transfers are real.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from cp_replay import Metered, Posting, Replay, Stock, peak_bytes, time_second_run

import attn
from attn import files
from attn.parallel.peers import Peers, peers_of
from attn.spec.operands import Operands
from attn.spec.options import check_options

FIGURES = files.Kind("this benchmark's figures", lambda content: b'"posting":' in content)
FORMAT = 2
OTHERS = ("ring", "all_gather", "all_to_all")
MEDIANS, SIGMA, TOKENS = (1100, 3000, 8000), 1.4, 8 * 8192  # with other tokens, the medians scale
COLUMNS = (
    "Batch",
    "Strategy",
    "Mean efficiency",
    "Worst",
    "Host, ms",
    "Plain call's host, ms",
    "MiB moved",
    "Planning, ms",
    "Peak",
)
Figures: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[], object]


def batches(options: argparse.Namespace) -> Iterator[Figures]:
    """Documents are drawn until the batch is full, and the last is cut to fit."""
    generator, total = random.Random(options.seed), options.ranks * options.tokens
    for middle in (max(1, each * total // TOKENS) for each in MEDIANS):
        for _ in range(options.batches):
            lengths: list[int] = []
            while left := total - sum(lengths):
                lengths.append(min(left, math.ceil(generator.lognormvariate(math.log(middle), SIGMA))))
            yield {"kind": f"median {middle:,}", "lengths": lengths}
    equal = [options.tokens // 2] * (2 * options.ranks)
    yield {"kind": f"{len(equal)} documents of {equal[0]:,}", "lengths": equal}


class Bench:
    def __init__(self, options: argparse.Namespace, posting: Posting) -> None:
        self.options, self.device = options, torch.empty(0, device=options.device).device
        self.real = dist.is_initialized()
        self.total = options.ranks * options.tokens
        self._values = self._random(4, 2 * self.total * options.heads * options.dim)  # with space for padding
        lines: Sequence[Peers]
        if self.real:
            lines = peers_of(None)
        else:
            stock = Stock(self._random(4 * self.total * options.heads * options.dim))
            lines = [Replay(rank, options.ranks, stock, posting) for rank in range(options.ranks)]
        self._peers = [Metered(each) for each in lines]
        self._ranks = {
            name: [parallel(each, name) for each in self._peers] for name in ("documents", *OTHERS)
        }

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def tensors(self, rows: Sequence[int], kv_heads: int | None = None) -> list[torch.Tensor]:
        """q, k, v and the output's gradient."""
        heads, kv_heads = self.options.heads, kv_heads or self.options.kv_heads
        shapes = [(*rows, each, self.options.dim) for each in (heads, kv_heads, kv_heads, heads)]
        return [
            x[: math.prod(shape)].view(shape).detach() for x, shape in zip(self._values, shapes, strict=True)
        ]

    def step(
        self,
        cp: attn.ContextParallel | None,
        packing: attn.Packing | None,
        causal: bool = True,
        kv_heads: int | None = None,
    ) -> Step:
        """Forward and backward over one rank's shard, or without `cp` over everything."""
        arguments: Figures = {"causal": causal, "backend": self.options.backend, "cp": cp}
        if packing is None:
            rows = [1, self.options.tokens if cp else self.total]
        else:
            arguments.update(qkv_format="thd", packing=packing)
            rows = [self._held(cp, packing) if cp else self.total]
        *inputs, dout = self.tensors(rows, kv_heads)
        inputs = [x.requires_grad_() for x in inputs]
        return lambda: torch.autograd.grad(attn.attention(*inputs, **arguments), inputs, dout)

    def _held(self, cp: attn.ContextParallel, packing: attn.Packing) -> int:
        return len(cp.shard(torch.empty(cp.size * self.options.tokens, device=self.device), packing))

    def compare(
        self, strategy: str, lengths: list[int] | None, rounds: int, earlier: Figures | None = None
    ) -> Figures:
        """One strategy on one batch. The unsharded call is timed in the same rounds, unless `earlier` has."""
        packing = None if lengths is None else attn.Packing(seqlens_q=lengths, device=self.device)
        ranks = self._ranks[strategy]
        planning = None if packing is None else self._planning_ms(ranks[len(ranks) // 2], packing)
        steps, whole = [self.step(cp, packing) for cp in ranks], self.step(None, packing)
        samples: list[list[tuple[float, float]]] = [[] for _ in steps]
        unsharded = [] if earlier is None else [(earlier["unsharded_ms"], earlier["plain_host_ms"])]
        for number in range(rounds):
            if earlier is None:
                unsharded.append(time_second_run(whole, self.device))
            # The unsharded call leaves the GPU at its power limit, so the ranks take turns to follow it.
            first = number * max(1, len(steps) // rounds)
            for rank in ((first + each) % len(steps) for each in range(len(steps))):
                if self.real:
                    dist.barrier()
                samples[rank].append(time_second_run(self._metered(rank, steps[rank]), self.device))
        rows = [
            (*map(median, zip(*times, strict=True)), peers.nbytes, peers.messages)
            for times, peers in zip(samples, self._peers, strict=True)
        ]
        rank_ms, host_ms, nbytes, messages = zip(*self._from_all(rows), strict=True)
        unsharded_ms, plain_host_ms = map(median, zip(*unsharded, strict=True))
        busiest = parallel(Replay(nbytes.index(max(nbytes)), self.options.ranks), strategy)
        return {
            "efficiency": unsharded_ms / self.options.ranks / max(rank_ms),
            "unsharded_ms": unsharded_ms,
            "rank_ms": rank_ms,
            "host_ms": host_ms,
            "plain_host_ms": plain_host_ms,
            "messages": messages,
            "bytes": sum(nbytes),
            "planning_ms": planning,
            "peak": self.peak(self.step(busiest, packing), self.options.kv_heads),
        }

    def _metered(self, rank: int, step: Step) -> Step:
        def run() -> object:
            self._peers[rank].nbytes = self._peers[rank].messages = 0
            return step()

        return run

    def _planning_ms(self, cp: attn.ContextParallel, packing: attn.Packing) -> float:
        """The layout, one shard, the ranks' comparison of these new lengths, and the rank's schedule."""
        start = time.perf_counter()
        operands = Operands(*(x.requires_grad_() for x in self.tensors([self._held(cp, packing)])[:3]))
        cp.plan(operands, check_options(causal=True), packing, self.options.backend)
        return (time.perf_counter() - start) * 1000

    def _from_all(self, rows: list[Any]) -> list[Any]:
        if not self.real:
            return rows
        gathered: list[Any] = [None] * self.options.ranks
        dist.all_gather_object(gathered, rows[0])
        return gathered

    def peak(self, step: Step, kv_heads: int) -> float:
        """As a multiple of a rank's q, k and v."""
        shard: int = self.options.tokens * (self.options.heads + 2 * kv_heads) * self.options.dim * 2
        return peak_bytes(step, self.device) / shard

    def ring_peaks(self, ranks: int) -> Figures:
        """The greatest of the first, middle and last ranks, whose blocks differ the most."""
        options = self.options
        quarter = options.tokens // 8 * 2 * ranks
        packing = attn.Packing(seqlens_q=[quarter, ranks * options.tokens - quarter], device=self.device)
        grouped = options.heads // math.gcd(options.heads, 4)
        peaks: Figures = {"ranks": ranks}
        for name, lengths, causal, kv_heads in (
            ("dense", None, True, options.kv_heads),
            ("packed", packing, True, options.kv_heads),
            ("no mask", None, False, options.kv_heads),
            ("grouped heads", None, True, grouped),
        ):
            rings = [parallel(Replay(rank, ranks), "ring") for rank in {0, ranks // 2, ranks - 1}]
            steps = (self.step(cp, lengths, causal, kv_heads) for cp in rings[: 3 if causal else 1])
            peaks[name] = max(self.peak(step, kv_heads) for step in steps)
        return peaks


def parallel(peers: Peers, strategy: str) -> attn.ContextParallel:
    return attn.ContextParallel(peers, strategy, pad=True)  # type: ignore[arg-type]


def measure(bench: Bench, result: Figures) -> Iterator[str]:
    """Fills in `result`, the figures that have targets first, and yields a line for each."""
    options = bench.options

    def line(name: str, strategy: str, timed: Figures) -> str:
        times = (
            f"ideal {timed['unsharded_ms'] / options.ranks:.2f} ms, slowest rank {max(timed['rank_ms']):.2f}"
        )
        host = f"host {max(timed['host_ms']):.2f} ms, and {timed['plain_host_ms']:.2f} for a plain call"
        return f"{name}, {strategy}: {timed['efficiency']:.1%}; {times}; {host}"

    if options.dense_rounds > 0:
        result["dense"] = bench.compare("ring", None, options.dense_rounds)
        yield line("dense", "ring", result["dense"])
    result["batches"] = list(batches(options))
    for batch in result["batches"]:
        batch["documents"] = bench.compare("documents", batch["lengths"], options.rounds)
        yield line(batch["kind"], "documents", batch["documents"])
    for ranks in options.memory_ranks:
        result.setdefault("ring_memory", []).append(peaks := bench.ring_peaks(ranks))
        yield "the ring's peak: " + ", ".join(f"{name} {value:.3g}" for name, value in peaks.items())
    for strategy in options.others:
        if strategy == "all_to_all" and options.kv_heads % options.ranks:
            continue
        for batch in result["batches"]:
            batch[strategy] = bench.compare(strategy, batch["lengths"], 1, batch["documents"])
            yield line(batch["kind"], strategy, batch[strategy])


def report(result: Figures) -> Iterator[str]:
    """Markdown, for docs/measurements.md."""

    def table(head: Sequence[object], rows: Sequence[Sequence[object]]) -> Iterator[str]:
        yield ""
        yield from (f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))

    groups = {("one sequence", "ring"): [result["dense"]]} if "dense" in result else {}
    for batch in result.get("batches", ()):
        for strategy in ("documents", *OTHERS):
            if strategy in batch:
                groups.setdefault((batch["kind"], strategy), []).append(batch[strategy])
    rows = [
        (
            kind,
            f"`{strategy}`",
            f"{mean(each['efficiency'] for each in timed):.1%}",
            f"{min(each['efficiency'] for each in timed):.1%}",
            f"{median(max(each['host_ms']) for each in timed):.2f}",
            f"{median(each['plain_host_ms'] for each in timed):.2f}",
            f"{mean(each['bytes'] for each in timed) / 2**20:,.0f}",
            "" if timed[0]["planning_ms"] is None else f"{median(each['planning_ms'] for each in timed):.1f}",
            f"{max(each['peak'] for each in timed):.1f}",
        )
        for (kind, strategy), timed in groups.items()
    ]
    transfers = "Transfers were real."
    if result["posting"]:
        exchange, message = result["posting"]
        costs = f"{exchange:.0f} µs for an exchange, and {message:.1f} µs for each message in it"
        transfers = f"No network was timed. Posting cost the host {costs}."
    backend = result["backend"] or "attn's own choice of backend"
    yield f"On {result['hardware']}, with torch {result['torch']}, {backend} and seed {result['seed']}."
    yield transfers
    yield from table(COLUMNS, rows)
    if both := [batch for batch in result.get("batches", ()) if batch.get("ring", {}).get("bytes")]:
        most = max(batch["documents"]["bytes"] / batch["ring"]["bytes"] for batch in both)
        yield f"\nOn any one batch, `documents` moved at most {most:.3f} times the ring's bytes."
    if peaks := result.get("ring_memory"):
        by_call = [(name, *(f"{each[name]:.2f}" for each in peaks)) for name in list(peaks[0])[1:]]
        yield from table(("The ring's peak, by ranks", *(each["ranks"] for each in peaks)), by_call)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--backend", help="for the ranks and the unsharded call; by default attn chooses")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="where to run")
    add("--seed", type=int, default=0, help="of the batches")
    add("--batches", type=positive, default=10, help="for each median")
    add("--ranks", type=positive, default=8, help="to replay; under torchrun, its processes are the ranks")
    add("--tokens", type=positive, default=8192, help="on each rank; a multiple of 8")
    add("--heads", type=positive, default=16, help="of the queries")
    add("--kv-heads", type=positive, help="of the keys and values, if fewer")
    add("--dim", type=positive, default=128, help="of each head")
    add(
        "--rounds", type=positive, default=3, help="for documents on each batch; the other strategies get one"
    )
    add("--dense-rounds", type=int, default=16, help="best a multiple of the ranks; 0 for no one sequence")
    add("--others", choices=OTHERS, nargs="*", default=OTHERS, help="strategies to run beside documents")
    add("--memory-ranks", type=positive, nargs="*", default=[2, 8, 32, 64], help="rings to measure")
    add(
        "--posting",
        type=float,
        nargs=2,
        help="µs for an exchange and a message; measured by default on a GPU",
    )
    add("--json", type=Path, help="a file for all the figures")
    options = parser.parse_args(arguments)
    options.kv_heads = options.kv_heads or options.heads
    if options.tokens % 8:
        parser.error(f"--tokens must be a multiple of 8, got {options.tokens}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible; rehearse with --device cpu --tokens 64 --heads 8 --batches 1")
    return options


def run(options: argparse.Namespace) -> Figures:
    on_gpu, real = options.device == "cuda", dist.is_initialized()
    leads = not real or dist.get_rank() == 0
    posting = Posting(*options.posting or ())
    if real:
        options.ranks = dist.get_world_size()
    elif on_gpu and options.posting is None:
        posting = Posting.measure()
    result: Figures = {name: value for name, value in vars(options).items() if name != "json"}
    result.update(version=FORMAT, torch=torch.__version__, posting=None if real else posting)
    result.update(hardware=torch.cuda.get_device_name() if on_gpu else "a CPU")
    if options.json:
        files.check_writable(options.json, FIGURES)
    torch.manual_seed(0)
    started = time.perf_counter()
    try:
        # A model wakes autograd's thread once for all its layers, where each replay would wake it again.
        with torch.autograd.set_multithreading_enabled(False):
            for line in measure(Bench(options, posting), result):
                if leads:
                    print(f"{time.perf_counter() - started:4.0f} s  {line}", flush=True)
                if leads and options.json:  # each time, so that a run which is cut short keeps its figures
                    files.write(options.json, f"{json.dumps(result)}\n".encode(), FIGURES)
    finally:
        if leads:
            print("", *report(result), sep="\n", flush=True)
    return result


def main() -> None:
    options = parse(None)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    gc.freeze()  # or a collection that walks all of PyTorch could fall into a timing
    try:
        run(options)
    except (attn.BackendError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
