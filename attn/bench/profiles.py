"""Where the time goes, for a figure that misses its target."""

from __future__ import annotations

import cProfile
from pathlib import Path

import torch

from attn.bench.contenders import Contender
from attn.bench.timing import synchronize

_LINES = 10
_HOST_CALLS, _GPU_CALLS = 50, 3


def of_host(contender: Contender) -> list[str]:
    """Each function's own time a call. The profiler inflates that of short ones."""
    with contender.context(), cProfile.Profile() as profiler:
        for _ in range(_HOST_CALLS):
            contender.run()
    lines = []
    for entry in sorted(profiler.getstats(), key=lambda entry: -entry.inlinetime)[:_LINES]:
        code = entry.code
        name = code if isinstance(code, str) else f"{Path(code.co_filename).name}: {code.co_qualname}"
        lines.append(f"{1e6 * entry.inlinetime / _HOST_CALLS:9.1f} µs  {name}")
    return lines


def of_gpu(contender: Contender, device: torch.device) -> list[str]:
    """Each kernel's time a call."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with contender.context(), torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        for _ in range(_GPU_CALLS):
            contender.run()
        synchronize(device)
    kernels = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: -event.device_time_total)
    lines = [f"{each.device_time_total / _GPU_CALLS:9.1f} µs  {each.key[:90]}" for each in kernels[:_LINES]]
    return lines or ["the profiler saw no kernel"]
