"""Run kernels on streams beside the caller's, so that each starts on the cores that another leaves idle.

No `record_stream` is used, since it keeps memory from reuse for as long as the host runs ahead. Instead, the
caller's stream joins a side stream before inputs are freed, and the side stream follows the caller's before
its results are freed. Without an NVIDIA GPU all this does nothing, and work runs in the same order.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, TypeVar

import torch

_Step = TypeVar("_Step")
_Result = TypeVar("_Result")


class SideStream:
    def __init__(self, device: torch.device, number: int = 0, priority: int = 0) -> None:
        self._home = home_stream(device)
        self._side = (
            None if self._home is None else _side(self._home, threading.get_ident(), number, priority)
        )
        self.current: contextlib.AbstractContextManager[Any] = (
            contextlib.nullcontext() if self._side is None else self._side
        )

    def follow(self) -> None:
        """Its later work waits for what the caller's stream has been given so far."""
        if self._side is not None and self._home is not None:
            self._side.wait_stream(self._home)

    def join(self) -> None:
        """The other way round."""
        if self._side is not None and self._home is not None:
            self._home.wait_stream(self._side)


def home_stream(device: torch.device) -> torch.Stream | None:
    on_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return torch.accelerator.current_stream(device) if on_nvidia else None


@functools.cache
def _side(home: torch.Stream, thread: int, number: int, priority: int) -> torch.Stream:
    """Always the same one, since PyTorch's allocator keeps freed memory for the stream that asked for it."""
    return torch.Stream(home.device, priority=priority)


def overlapped(
    steps: Iterable[tuple[_Step, Iterable[Callable[[], _Result]]]], streams: Sequence[SideStream]
) -> Iterator[tuple[_Step, list[_Result]]]:
    """Each step with its launches' results, ready for the caller's stream.

    With `streams`, steps run on them in turn, and each is yielded once the next has been launched.
    """
    running: list[tuple[_Step, list[_Result], SideStream, object]] = []

    def finish() -> tuple[_Step, list[_Result]]:
        step, results, stream, _ = running[0]
        stream.join()
        del running[0]  # with its launches, which hold their inputs
        return step, results

    turns = cycle(streams)
    try:
        for step, launches in steps:
            if not streams:
                yield step, list(map(operator.call, launches))  # each is made, run and dropped in turn
                continue
            stream, launches = next(turns), list(launches)  # their inputs are made on the caller's stream
            running.append((step, [], stream, launches))
            stream.follow()
            with stream.current:
                running[-1][1].extend([launch() for launch in launches])
            del launches
            if len(running) == 2:
                yield finish()
        if running:
            yield finish()
    finally:
        while running:  # after an error, their inputs are about to be freed
            finish()
