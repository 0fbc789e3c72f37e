"""Compile ahead of the timing: FA4's kernels in other processes, and cuDNN's plans meanwhile in this one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from attn.backends import BACKENDS
from attn.bench.contenders import Inputs
from attn.bench.records import FORCED, Settings, Trial

_BYTES_A_WORKER = 4 * 2**30


@contextlib.contextmanager
def filling_fa4_cache(settings: Settings, device: torch.device) -> Iterator[None]:
    """Each configuration takes seconds to compile, and a tenth of a second to load from FA4's disk cache."""
    workers = 0
    if device.type == "cuda" and BACKENDS["fa4"].installed_version():
        room = torch.cuda.mem_get_info(device)[0] // _BYTES_A_WORKER
        workers = min(len(os.sched_getaffinity(0)), room - 1, len(settings.trials))
    if workers < 2:
        yield
        return
    names = [FORCED + "fa4", *["fa4"] * settings.compares]
    # The results are not looked at: whatever fails there fails again when it is measured, and is reported.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        for trial in sorted(settings.trials, key=lambda trial: not trial.training):
            pool.submit(_compile, trial, names, device)
        yield


def _end_with_parent() -> None:
    """A worker whose parent is killed would wait for ever, holding its GPU memory."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _compile(trial: Trial, names: list[str], device: torch.device) -> None:
    warnings.simplefilter("ignore")
    torch.cuda.set_device(device)
    inputs = Inputs(trial, device)
    for name in names:
        inputs.contender(name).run()
    del inputs
    torch.cuda.empty_cache()
