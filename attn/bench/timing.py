"""Time contenders in turn, so that heat and clock speed fall on all alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from attn.bench.contenders import Contender

_BURST_SECONDS = 0.005
_LONGEST_BURST = 50  # calls; more could fill the launch queue, and the host would wait
_HOST_ROUNDS = 3  # times as many, since they are short and the host is noisy


def interleave(
    contenders: Mapping[str, Contender], rounds: int, device: torch.device, on_host: bool
) -> dict[str, tuple[float, float]]:
    """Each one's median microseconds a call, and the interquartile range over that."""
    burst = _gpu_burst if device.type == "cuda" and not on_host else _host_burst
    calls = {}
    for name, contender in contenders.items():
        seconds = burst(contender, 1, device)()
        calls[name] = max(1, min(_LONGEST_BURST, round(_BURST_SECONDS / seconds)))
    readings: dict[str, list[Callable[[], float]]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds * (_HOST_ROUNDS if on_host else 1)):
        for name in shuffler.sample(list(contenders), len(contenders)):
            readings[name].append(burst(contenders[name], calls[name], device))
    summaries = {}
    for name, pending in readings.items():
        low, median, high = statistics.quantiles((read() for read in pending), method="inclusive")
        summaries[name] = (1e6 * median, (high - low) / median)
    return summaries


def peak_bytes(contender: Contender, device: torch.device) -> int | None:
    """The most that one call holds beyond its inputs: results, copies and workspaces."""
    if device.type != "cuda":
        return None
    # As requested, not as allocated: the allocator may hand out a larger block that happens to be free.
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats(device)
    with contender.context():
        contender.run()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _gpu_burst(contender: Contender, calls: int, device: torch.device) -> Callable[[], float]:
    """Its reading is taken later, so that the GPU never idles between contenders."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with contender.context():
        contender.run()
        start.record()
        for _ in range(calls):
            contender.run()
        stop.record()

    def read() -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000 / calls

    return read


def _host_burst(contender: Contender, calls: int, device: torch.device) -> Callable[[], float]:
    with contender.context():
        contender.run()
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            contender.run()
        seconds = time.perf_counter() - start
    return lambda: seconds / calls
