"""Make a replay's kernels 10% slower, for compare_margin.py. It runs inside the environment."""

import collections
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch

_SHARE = 0.1


def slow_down(generation: str) -> None:
    """The forward at the library's public functions, and the backward where the replay starts it."""
    torch.autograd.grad = _slowed(torch.autograd.grad)
    if generation == "none":
        functions: Any = torch.nn.functional
        functions.scaled_dot_product_attention = _slowed(functions.scaled_dot_product_attention)
        return
    library = importlib.import_module("attn_qa_plugin.replay.server").load(generation, None)
    for name in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"):
        if hasattr(library, name):
            setattr(library, name, _slowed(getattr(library, name)))


def _slowed(function: Callable[..., Any]) -> Callable[..., Any]:
    pending: collections.deque[tuple[Any, Any]] = collections.deque()
    recent = collections.deque([0.0], maxlen=3)  # A GPU's time is known only once it has finished.

    @functools.wraps(function)
    def run(x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not x.is_cuda:
            began = time.thread_time()
            result = function(x, *arguments, **keywords)
            _spin(_SHARE * (time.thread_time() - began))
            return result
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = function(x, *arguments, **keywords)
        stop.record()
        pending.append((start, stop))
        while pending and pending[0][1].query():
            start, stop = pending.popleft()
            recent.append(start.elapsed_time(stop) / 1000)
        torch.cuda._sleep(int(_SHARE * min(recent) * _cycles_a_second()))
        _spin(_SHARE * min(recent))  # For a call that waits for the host.
        return result

    return run


def _spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@functools.cache
def _cycles_a_second() -> float:
    cycles, (start, stop) = 10**8, (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)  # Wakes the clock.
    start.record()
    torch.cuda._sleep(cycles)
    stop.record()
    stop.synchronize()
    return cycles / (float(start.elapsed_time(stop)) / 1000)
