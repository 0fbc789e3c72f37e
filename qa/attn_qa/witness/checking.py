"""Hand calls to the verifier, and report what it finds."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from time import sleep, time
from typing import TYPE_CHECKING, Any

from . import attempts, background, events, tensors
from .callers import Place, line_of
from .families.family import Family
from .reading.user_reader import UserReader

if TYPE_CHECKING:
    from .calls import EntryPoint
    from .ranks import Rank

_MOST_PLACES = 20  # that a process tells of. Wrong answers elsewhere are only counted.
_PATIENCE_SECONDS = 30.0  # for a GPU that ends no scan, when the process is ending
_LISTENING_SECONDS = 0.05
_is_ending = False
_places: set[object] = set()
_session: Any = None


class Occasion:
    """One call. verify/verdict.py has what the verifier asks of it."""

    __slots__ = ("checks", "device", "graph", "number", "place", "point", "rank")

    def __init__(self, point: EntryPoint, number: int, device: int, graph: Any, rank: Rank) -> None:
        self.point = point
        self.number = number
        self.device = device
        self.graph = graph
        self.rank = rank
        self.checks = ""
        self.place: Place | None = None

    def remember_place(self) -> None:
        self.place = self.point.places.of_this_call()

    def is_like(self, other: Occasion) -> bool:
        return self.place is other.place and self.rank == other.rank and self.device == other.device

    def numbered(self, number: int) -> Occasion:
        other = Occasion(self.point, number, self.device, None, self.rank)
        other.place = self.place
        return other

    def revise(self, kind: str, old: Any, new: Any, checks: str = "", replay: int = 0) -> None:
        if new[0] == "wrong":
            self.report_wrong(new[1], replay)
        self.point.count(self.device, self.rank, kind, old, times=-1, returned=False)
        self.point.count(self.device, self.rank, kind, new, checks, returned=False)

    def report_wrong(self, detail: str, replay: int = 0) -> None:
        """The first at each place is told at once. The rest there are counted with it."""
        point, line, attempt = self.point, line_of(self.place), attempts.label(attempts.current[0])
        key = "wrong", point, line, attempt
        if key not in events.counters:
            if len(_places) >= _MOST_PLACES:
                return
            _places.add(key)
            when = f"call {self.number}" + (f", in replay {replay} of its CUDA graph" if replay else "")
            events.add_counter(
                key,
                "wrong",
                kernel=point.kernel,
                entry=point.name,
                direction=point.direction,
                detail=detail,
                line=line,
                rank=self.rank[0],
                attempt=attempt,
                first=when,
                time=time(),
            )
            places = [line and f"at {line}", f"in rank {self.rank[0]}" if self.rank[1] else None]
            heading = " ".join(filter(None, [f"wrong answer from {point.kernel} {point.direction}", *places]))
            _say(f"attn-qa: {heading}, in {when}: {detail.splitlines()[0]}")
        page, place = events.counters[key]
        page[place] += 1


def watch(family: Family | None, reader: str | None, entry: str, function: Any, direction: str) -> Any:
    if tensors.torch is None:
        return lambda *call: ("", ("unverified", "torch was not imported"))
    from . import verify

    global _session
    if _session is None:
        seed = events.SETTINGS["seed"]
        _session = verify.Session(
            verify.Budget(events.SETTINGS["budget"], seed),
            seed,
            save_to=events.SETTINGS.get("save_faults"),
            current_test=lambda: attempts.current[0],
            record_time=_record_time,
            before_scanning=_listen_to_the_end,
        )
    way = UserReader(reader, events.SETTINGS["root"], function, direction) if reader else family
    return verify.watch(way, entry, direction, function, _session)


def _record_time(checks: str, seconds: float) -> None:
    page, place = events.counters.get(checks) or events.add_counter(
        checks, "checking", checks=checks, seed=events.SETTINGS["seed"], process=events.process_name()
    )
    page[place] += int(seconds * 1e9)


def _say(line: str) -> None:
    """Past whatever the job has put in the place of sys.stderr."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
    with contextlib.suppress(OSError):
        os.write(2, f"{shown}\n".encode(errors="replace"))


def _listen_to_the_end() -> None:
    """A job may make no further call after a fault, and then hang or be killed."""

    def listen() -> None:
        while not _is_ending:
            for scanner in list(_session.scanners.values()):
                scanner.read_mail()
            sleep(_LISTENING_SECONDS)

    background.start(listen)
    _wait_at_exit()


def _wait_at_exit() -> None:
    """A process's last calls may still be on the GPU. multiprocessing ends a worker with `os._exit`."""
    end, process = os._exit, os.getpid()

    def wait(patience: float = _PATIENCE_SECONDS) -> None:
        global _is_ending
        if os.getpid() != process:
            return
        _is_ending = True
        if not patience:
            for scanner in _session.scanners.values():
                scanner.read_mail()
            return
        # After an error on the GPU nothing can be read there, and the job has seen that error.
        with contextlib.suppress(RuntimeError):
            finished = [scanner.finish(patience) for scanner in _session.scanners.values()]
            if not all(finished):
                events.write("unwatched", reason="a process ended while its last calls were still on the GPU")
            _session.hear_from_gpus()

    @functools.wraps(end)
    def wait_and_end(status: int) -> None:
        try:
            wait(0 if status else _PATIENCE_SECONDS)  # A job that fails must not be held up.
        finally:
            end(status)

    atexit.register(wait)
    os._exit = wait_and_end  # type: ignore[assignment]


os.register_at_fork(after_in_child=_places.clear)
