"""Count a kernel call once it has returned, if it ran on real tensors. Nothing here raises into the call."""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import _bootstrap
from typing import Any

from . import attempts, checking, events, graphs, interruptions, ranks, tensors, untraced
from .callers import Callers, Places
from .checking import Occasion
from .compiled import IS_COMPILED
from .entries import Entry
from .families import FAMILIES
from .graphs import Graph
from .ranks import Rank
from .reading.errors import SHORT_OF_MEMORY, is_out_of_memory, short_message

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Verdict = tuple[str, str] | None

_VERIFYING = "(verifying)"  # In place of a kernel: the calls that are made now are not the job's.
_MODULE_LOCKS: dict[str, Any] = getattr(_bootstrap, "_module_locks", {})
_FIND_AND_LOAD = _bootstrap._find_and_load.__code__  # type: ignore[attr-defined]


class ThreadState:
    __slots__ = ("inside", "returned", "unjudged")

    def __init__(self) -> None:
        self.inside: str | None = None  # The kernel whose call is under way.
        self.returned = 0  # How many witnessed calls have returned.
        # By the kernel and direction whose next call judges them: calls, each with its device.
        self.unjudged: dict[tuple[str, str], list[tuple[EntryPoint, int]]] = {}


class _Local(threading.local):
    """Its attributes are slow to reach, so it has one."""

    def __init__(self) -> None:
        self.thread = ThreadState()


local = _Local()
_numbers: dict[tuple[str, str], Iterator[int]] = {}  # A kernel's calls in one direction are numbered from 1.


class EntryPoint:
    def __init__(self, entry: Entry, name: str, function: Any, origin: Callable[[], dict[str, Any]]) -> None:
        self.kernel, self.direction, self.name, self.function = entry.kernel, entry.direction, name, function
        self.family = FAMILIES[entry.family] if entry.family else None
        self._declined = self.family.declined if self.family else None
        self._judged_by = self.family.judged_by if self.family else None
        self._reader = entry.reader
        self.places = Places()
        self.origin = functools.cache(origin)
        self._callers = (
            Callers(self) if events.SETTINGS.get("callers") and self.direction == "forward" else None
        )
        # PyTorch can hand its own operator over to FA3 or FA4. The call is then theirs alone.
        self._delegates = name.startswith("aten::")
        self._verify = bool(events.SETTINGS.get("verify"))
        self._record = bool(events.SETTINGS.get("record")) and not entry.calls_others
        self._numbers = _numbers.setdefault((self.kernel, self.direction), itertools.count(1))
        self._check: Any = None
        self._recorder: Any = None

    def call(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if untraced.is_idle():
            return self._watch(function, args, kwargs)
        return untraced.run(type(self)._watch, self, function, args, kwargs)

    def _watch(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """A job that waits for the host pays for each step here, in every call."""
        thread = local.thread
        outer = thread.inside
        if (
            outer == self.kernel or outer is _VERIFYING
        ):  # One entry point reached through another is one call.
            return function(*args, **kwargs)
        try:
            device, rank = tensors.device_of(args, kwargs), ranks.rank()
        except Exception as error:
            device = None
            report_fault(self.name, error)
        if device is None:
            return function(*args, **kwargs)
        graph = graphs.joined_on(device) if graphs.capturing else None
        kind, verdict, occasion = "", None, None
        try:
            if self._verify:
                occasion = Occasion(self, next(self._numbers), device, graph, rank)
                thread.inside = _VERIFYING
                kind, verdict = self._begin_check(function, args, kwargs, occasion)
            thread.inside, before = self.kernel, thread.returned
            result = function(*args, **kwargs)
            if self._declined and self._declined(result):
                return result
            if not (self._delegates and thread.returned != before):
                thread.inside = _VERIFYING
                if callable(verdict):
                    try:
                        kind, verdict = verdict(result)
                    except Exception as error:
                        verdict = _failed_check(error)
                if occasion and verdict and verdict[0] == "wrong":
                    self._report_wrong(occasion, verdict[1])
                checks = occasion.checks if occasion else ""
                if graph is None and not thread.unjudged:
                    self.count(device, rank, kind, verdict, checks)
                else:
                    self._count_with_others(graph, device, rank, kind, verdict, checks)
                try:
                    if self._callers and self._callers.is_due(device, args, kwargs):
                        self._callers.note(device, args, kwargs)
                    if self._record and not (_MODULE_LOCKS and _is_importing()):
                        self._record_call(args, kwargs)
                except Exception as error:
                    report_fault(self.name, error)
        finally:
            thread.inside = outer
        thread.returned += 1
        return result

    def wrap(self, function: Any, *, traceable: bool = False) -> Any:
        """torch.compile may trace through a `traceable` function. Only an operator's calls are then seen."""
        call, kernel, is_operator = self.call, self.kernel, "::" in self.name

        @functools.wraps(function)
        def witnessed(*args: Any, **kwargs: Any) -> Any:
            if tensors.is_compiling():
                if traceable:
                    if not is_operator:
                        report_compiled(kernel)
                    return function(*args, **kwargs)
                return tensors.torch.compiler.disable(call)(function, args, kwargs)
            return call(function, args, kwargs)

        untraced.hide(witnessed)
        return witnessed

    def _begin_check(
        self, function: Callable[..., Any], args: Arguments, kwargs: Keywords, occasion: Occasion
    ) -> Any:
        """The call's kind, and its verdict or what gives one from its result."""
        try:
            if self._judged_by and (judge := self._judged_by(kwargs)):
                local.thread.unjudged.setdefault((judge, self.direction), []).append((self, occasion.device))
                return f"through {judge}", None
            if self._check is None:
                self._check = checking.watch(
                    self.family, self._reader, self.name, self.function, self.direction
                )
            # A compiled graph only shows us its results, and has no kernel that we could call.
            again = None if IS_COMPILED in kwargs else functools.partial(function, *args, **kwargs)
            kind, verdict = self._check(args, kwargs, occasion, again)
        except Exception as error:
            return "", _failed_check(error)
        if isinstance(verdict, tuple) and verdict[0] == "wrong":  # Bad offsets: the call may never return.
            self._report_wrong(occasion, verdict[1])
            self.count(occasion.device, occasion.rank, kind, verdict, returned=False)
            return kind, None
        return kind, verdict

    def _report_wrong(self, occasion: Occasion, detail: str) -> None:
        try:
            occasion.remember_place()
            occasion.report_wrong(detail)
        except Exception as error:
            report_fault(self.name, error)

    def _count_with_others(
        self, graph: Graph | None, device: int, rank: Rank, kind: str, verdict: Verdict, checks: str
    ) -> None:
        """With the call that it judges, and with the graph that it joins."""
        counted = [(self, device, kind, verdict, checks, True)]
        if waiting := local.thread.unjudged.get((self.kernel, self.direction)):
            point, its_device = waiting.pop(0)
            counted.append((point, its_device, f"through {self.kernel}", verdict, checks, False))
        if graph is not None:
            graph.calls.update(counted)
            return
        for point, device, kind, verdict, checks, returned in counted:
            point.count(device, rank, kind, verdict, checks, returned=returned)

    def _record_call(self, args: Arguments, kwargs: Keywords) -> None:
        if self._recorder is None and tensors.torch is not None:
            from .recorder import Recorder

            self._recorder = Recorder(self.kernel, self.direction, self.family, self.name, self.function)
        if self._recorder:
            self._recorder.count(args, kwargs)

    def count(
        self,
        device: int,
        rank: Rank,
        kind: str,
        verdict: Verdict,
        checks: str = "",
        *,
        times: int = 1,
        returned: bool = True,
    ) -> None:
        """Unless it has `returned`, only its verdict and its checks count."""
        try:
            number, phase = attempts.current[0], attempts.current[1]
            if verdict and verdict[0] == "wrong":
                verdict = "wrong", ""
            importing = _is_importing() if _MODULE_LOCKS else False
            key = self, number, phase, importing, device, rank, kind, verdict, checks, returned
            page, place = events.counters.get(key) or events.add_counter(
                key,
                kernel=self.kernel,
                direction=self.direction,
                attempt=attempts.label(number),
                phase=phase,
                importing=importing,
                returned=returned,
                rank=rank[0],
                world=rank[1],
                outer_world=ranks.outer_world(),
                kind=kind,
                verdict=verdict,
                checks=checks,
                origin=self.origin(),
                **tensors.describe(device),
            )
            page[place] += times
        except Exception as error:
            report_fault(self.name, error)


class Unwatchable(EntryPoint):
    """Attention whose calls cannot be read. It is reported, unless it hands its work to a watched kernel."""

    def _watch(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        thread = local.thread
        before = thread.returned
        result = function(*args, **kwargs)
        if thread.returned == before and thread.inside is None:
            report_unseen(self.kernel, "ran, and cannot be watched")
        return result

    def wrap(self, function: Any, *, traceable: bool = False) -> Any:
        return super().wrap(function, traceable=True)


def entry_point(entry: Entry, name: str, function: Any, origin: Callable[[], dict[str, Any]]) -> EntryPoint:
    is_watched = entry.family is None or FAMILIES[entry.family].watched
    return (EntryPoint if is_watched else Unwatchable)(entry, name, function, origin)


untraced.hide(EntryPoint.call, _Local.__init__, ThreadState.__init__, tensors.is_compiling)


def replay(graph: Graph, launch: Callable[[], None]) -> None:
    """Each of the graph's calls counts once more."""
    conclude = _check_replay(graph.checker.before_replay) if graph.checker else None
    was_launched = False
    try:
        launch()
        was_launched, rank = True, ranks.rank()
        for (point, device, kind, verdict, checks, returned), times in graph.calls.items():
            point.count(device, rank, kind, verdict, checks, times=times, returned=returned)
        local.thread.returned += 1
    finally:
        if conclude:
            _check_replay(conclude, was_launched)


def _check_replay(step: Callable[..., Any], *arguments: Any) -> Any:
    thread = local.thread
    outer, thread.inside = thread.inside, _VERIFYING
    try:
        return step(*arguments)
    except Exception as error:
        if (reason := _failed_check(error)[1]) != SHORT_OF_MEMORY:
            report_unseen("a CUDA graph", f"was replayed, and {reason}")
        return None
    finally:
        thread.inside = outer


def _failed_check(error: Exception) -> tuple[str, str]:
    """The verdict of a call whose check has raised."""
    interruptions.pass_on(error)
    if is_out_of_memory(error):
        return "unverified", SHORT_OF_MEMORY
    parts = ["the check itself failed", type(error).__name__, short_message(error)]
    return "unverified", ": ".join(filter(None, parts))


_unseen: set[str] = set()


def report_unseen(kernel: str, how: str) -> None:
    if kernel not in _unseen and not (_MODULE_LOCKS and _is_importing()):
        _unseen.add(kernel)
        events.write("unseen", kernel=kernel, how=how)


def report_compiled(kernel: str) -> bool:
    report_unseen(kernel, "ran inside torch.compile, where it cannot be watched")
    return True


# Dynamo then calls it once as it traces, and the graph is neither broken nor changed.
report_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code is not _FIND_AND_LOAD:
        frame = frame.f_back
    return frame is not None


_faulty: set[str] = set()


def report_fault(what: str, error: Exception) -> None:
    """Once for each entry point. A call that is not counted can fail a run, and never pass one."""
    interruptions.pass_on(error)
    if what not in _faulty:
        _faulty.add(what)
        with contextlib.suppress(Exception):
            events.write("unwatched", reason=f"{what} could not be watched: {type(error).__name__}: {error}")
