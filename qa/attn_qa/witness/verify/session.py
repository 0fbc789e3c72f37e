"""What all the checks of one process share."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter

import torch

from .. import background
from .budget import Budget
from .scan.driver import Driver, compiled_for
from .scan.scanner import Scanner
from .schedule import Work

_MOST_OUTPUTS = 2**16


class Session:
    def __init__(
        self,
        budget: Budget,
        seed: int,
        *,
        save_to: str | None = None,
        current_test: Callable[[], int] = lambda: 0,
        record_time: Callable[[str, float], None] = lambda checks, seconds: None,
        before_scanning: Callable[[], None] = lambda: None,
    ) -> None:
        """Reproducers hold the user's tensors, so they are written only if `save_to` names a folder."""
        self.budget, self.save_to, self.current_test = budget, save_to, current_test
        self._record_time, self._before_scanning = record_time, before_scanning
        self._seeds = itertools.count(seed << 24)
        # By the address of a forward call's q: that of its output, and the memory that holds it.
        self._outputs: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}
        self.scanners: dict[int, Scanner] = {}
        self._starting = threading.Lock()
        self._seconds_on_gpus = 0.0

    def new_seed(self) -> int:
        return next(self._seeds) % 2**63

    def about_twice(self, count: int) -> int:
        """Exactly twice would always come to the same layers."""
        return math.ceil(count * random.Random(self.new_seed()).uniform(1.5, 2.5))

    def scanner(self, device: int) -> Scanner:
        if device not in self.scanners:
            with self._starting:
                if device not in self.scanners:
                    self.scanners[device] = Scanner(Driver(device))
                    if len(self.scanners) == 1:
                        self._before_scanning()
        return self.scanners[device]

    @contextlib.contextmanager
    def starting_scanner(self, device: torch.device) -> Iterator[None]:
        """The scan is compiled meanwhile. That takes about as long as a first check's loading of kernels."""
        if device.type != "cuda" or device.index in self.scanners:
            yield
            return
        capability = torch.cuda.get_device_capability(device)

        def compile_scan() -> None:
            with contextlib.suppress(Exception):  # It is raised again below.
                compiled_for(capability)

        with contextlib.suppress(RuntimeError):  # No more threads may be started.
            background.start(compile_scan)
        try:
            yield
        finally:
            self.scanner(device.index)

    def note_forward(self, query: int, output: torch.Tensor, offset: int = 0) -> None:
        if len(self._outputs) >= _MOST_OUTPUTS:
            self._outputs.clear()
        self._outputs[query] = output.data_ptr() + offset, weakref.ref(output.untyped_storage())

    def follows_forward(self, query: int, output: int) -> bool:
        """Once an output is freed, its address may go to any tensor, such as a rounded copy of it."""
        noted = self._outputs.get(query)
        return noted is not None and noted[0] == output and noted[1]() is not None

    @contextlib.contextmanager
    def timed(self, work: Work, after: torch.device) -> Iterator[None]:
        """The job's own work on that device is waited for first."""
        if after.type == "cuda":
            torch.cuda.current_stream(after).synchronize()
            self.hear_from_gpus()
        began = perf_counter()
        try:
            yield
        finally:
            seconds = perf_counter() - began
            self._record_time("first" if work.is_free else "later", seconds)
            (self.budget.spend_on_first_checks if work.is_free else self.budget.spend)(seconds)

    def spend_on_scans(self, seconds: float) -> None:
        self._record_time("finite", seconds)
        self.budget.spend_on_scans(seconds)

    def hear_from_gpus(self) -> None:
        seconds = 0.0
        for scanner in list(self.scanners.values()):
            scanner.read_mail()
            seconds += scanner.progress()[1]
        if seconds > self._seconds_on_gpus:
            self.spend_on_scans(seconds - self._seconds_on_gpus)
            self._seconds_on_gpus = seconds
