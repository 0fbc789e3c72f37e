"""What importing attn adds to importing torch."""

from __future__ import annotations

import compileall
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attn.bench.records import Imports

_PROCESSES = 3
_SCRIPT = """
from time import perf_counter as now
times = [now()]
import torch
times.append(now())
import attn
times.append(now())
attn.attention
times.append(now())
print(*(after - before for before, after in zip(times, times[1:])))
"""


def measure() -> Imports:
    """The median of a few fresh processes."""
    compileall.compile_dir(Path(__file__).parents[1], quiet=2)  # as an installer does, and did for torch
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: _once(), range(_PROCESSES)))
    return sorted(runs, key=lambda run: (run.attn + run.attention) / run.torch)[_PROCESSES // 2]


def _once() -> Imports:
    command = [sys.executable, "-c", _SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    torch, attn, attention = map(float, done.stdout.split()[-3:])
    return Imports(torch, attn, attention)
