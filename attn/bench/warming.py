"""Compile ahead of the timing: FA4's kernels in other processes, and cuDNN's plans meanwhile in this one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from attn.backends import BACKENDS
from attn.bench.contenders import Inputs
from attn.bench.records import FORCED, Settings, Trial
from attn.bench.supervisor import end_with_parent
from attn.masking import masked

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
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), end_with_parent) as pool:
        for trial in _distinct_first(settings.trials):
            pool.submit(_compile, trial, names, device)
        yield


def hide_deprecations() -> None:
    """FA4's stack has hundreds, and the DSL undoes any filter when it is imported."""

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if "Deprecat" not in category.__name__:
            print(masked(f"{category.__name__}: {message}"), file=sys.stderr)

    warnings.showwarning = show


def _distinct_first(trials: list[Trial]) -> list[Trial]:
    """Shapes that differ only in size mostly share kernels, so the later of them find theirs on the disk."""
    firsts: dict[object, Trial] = {}
    for trial in sorted(trials, key=lambda trial: not trial.training):
        shape = trial.shape
        kind = (
            shape.dim,
            shape.dtype,
            shape.causal,
            bool(shape.window),
            bool(shape.packed),
            bool(shape.kv_heads),
        )
        firsts.setdefault((*kind, shape.length == 1, trial.training), trial)
    return list(dict.fromkeys([*firsts.values(), *trials]))


def _compile(trial: Trial, names: list[str], device: torch.device) -> None:
    hide_deprecations()
    torch.cuda.set_device(device)
    inputs = Inputs(trial, device)
    for name in names:
        inputs.contender(name).run()
    del inputs
    torch.cuda.empty_cache()
