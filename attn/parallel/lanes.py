"""Run successive steps on two streams in turn, so that each starts on the cores that the last leaves idle."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Generic, NamedTuple, TypeVar

import torch

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_Step = TypeVar("_Step")
_Result = TypeVar("_Result")


def home_stream(device: torch.device) -> torch.Stream | None:
    on_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return torch.accelerator.current_stream(device) if on_nvidia else None


def overlapped(
    steps: Iterable[tuple[_Step, Sequence[Callable[[], _Result]]]], home: torch.Stream | None
) -> Iterator[tuple[_Step, list[_Result]]]:
    """Each step with its launches' results, ready for use on `home`, once the next step has been launched.

    No `record_stream` is needed. A launch holds its inputs until `home` has waited for it, and a lane
    allocates only after it has waited for `home`, where its earlier results were used.
    """
    if home is None:
        for step, launches in steps:
            yield step, [launch() for launch in launches]
        return
    lanes = cycle(_lanes(home, threading.get_ident()))
    running: list[_Running[_Step, _Result]] = []
    try:
        for step, launches in steps:
            running.append(_Running(step, launches, next(lanes) if launches else None, []))
            running[-1].start(home)
            if len(running) == 2:
                yield running.pop(0).finish(home)
        if running:
            yield running.pop().finish(home)
    finally:
        for each in running:  # after an error, their inputs are about to be freed
            each.finish(home)


class _Running(NamedTuple, Generic[_Step, _Result]):
    step: _Step
    launches: Sequence[Callable[[], _Result]]
    lane: torch.Stream | None  # None for an idle step
    results: list[_Result]

    def start(self, home: torch.Stream) -> None:
        if self.lane is not None:
            self.lane.wait_stream(home)
            with self.lane:
                self.results.extend(launch() for launch in self.launches)

    def finish(self, home: torch.Stream) -> tuple[_Step, list[_Result]]:
        if self.lane is not None:
            home.wait_stream(self.lane)
        return self.step, self.results


@functools.cache
def _lanes(home: torch.Stream, thread: int) -> tuple[torch.Stream, torch.Stream]:
    """Always the same two, since PyTorch's allocator keeps freed memory for the stream that asked for it."""
    return _private_stream(home), _private_stream(home)


def _private_stream(home: torch.Stream) -> torch.Stream:
    """PyTorch hands out the same 32 in turn. Another user of a lane could allocate what `home` reads."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(home.device):
        home.record_event()  # any runtime call makes the device's context current in this thread
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"CUDA could not make a stream on {home.device}: error {status}")
    stream = torch.cuda.ExternalStream(handle.value, home.device)
    # The plain class waits and switches without running Python.
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)
