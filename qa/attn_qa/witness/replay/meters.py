"""The time and memory of one call."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

import torch

Run = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def once(run: Run, device: torch.device) -> float:
    """Seconds by the clock, until the GPU has finished."""
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def burst(run: Run, calls: int, device: torch.device) -> float:
    """Seconds a call, among calls made back to back. A GPU that waits for the host counts the wait."""
    if device.type != "cuda":
        return min(once(run, device) for _ in range(calls + 1))  # Other processes only ever add to it.
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # It takes the GPU over from the last environment, and lets the host get ahead.
    start.record()
    for _ in range(calls):
        run()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000 / calls


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most that the call holds beyond its inputs: results, copies and workspaces."""
    if device.type != "cuda":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            run()
        assert profile.kineto_results is not None
        changes = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
        in_order = sorted(changes, key=lambda event: event.start_ns())
        return int(max(itertools.accumulate((event.nbytes() for event in in_order), initial=0)))
    # As requested, not as allocated: the allocator may hand out a larger block that happens to be free.
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats(device)
    run()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
