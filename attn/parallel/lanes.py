"""Run successive steps on two streams in turn, so that each starts on the cores that the last leaves idle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Generic, NamedTuple, TypeVar

import torch

_Step = TypeVar("_Step")
_Result = TypeVar("_Result")


def home_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device) if device.type == "cuda" else None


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
    lanes = cycle(_lanes(home))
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
def _lanes(home: torch.Stream) -> tuple[torch.Stream, torch.Stream]:
    """Always the same two, since PyTorch's allocator keeps freed memory for the stream that asked for it."""
    return torch.Stream(home.device), torch.Stream(home.device)
