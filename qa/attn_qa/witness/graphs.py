"""Count the calls of a CUDA graph when it is replayed. Under capture they do not run."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from typing import Any

from . import tensors, untraced


class Graph:
    def __init__(self) -> None:
        self.calls: Counter[tuple[Any, ...]] = Counter()  # By an entry point and what it counts a call under.
        self.checker: Any = None  # verify/replays.py sets it.


capturing: dict[int, Graph] = {}
"""By device."""
_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def joined_on(device: int) -> Graph | None:
    """The graph that a launch would now be added to."""
    graph = capturing.get(device)
    return graph if graph is not None and tensors.torch.cuda.is_current_stream_capturing() else None


def watch(torch: Any) -> None:
    from .calls import replay

    kind = torch.cuda.CUDAGraph
    # Newer releases end a capture in two steps, and take only the first after an error.
    ending = "capture_end_pre" if "capture_end_pre" in vars(kind) else "capture_end"
    begin, end, launch = kind.capture_begin, getattr(kind, ending), kind.replay

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        capturing[torch.cuda.current_device()] = _graphs[self] = Graph()

    @functools.wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> None:
        for device in [device for device, graph in capturing.items() if graph is _graphs.get(self)]:
            del capturing[device]
        end(self, *args, **kwargs)

    @functools.wraps(launch)
    def counted_replay(self: Any) -> None:
        graph = _graphs.get(self)
        if graph is None or not graph.calls:
            launch(self)
        else:
            untraced.run(replay, graph, functools.partial(launch, self))

    untraced.hide(capture_begin, capture_end, counted_replay)
    kind.capture_begin, kind.replay = capture_begin, counted_replay
    setattr(kind, ending, capture_end)
