"""Count a kernel call once it has returned, if it ran on real tensors. Nothing here raises into the call."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from importlib import _bootstrap
from typing import Any

from . import attempts, events, ranks, tensors

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_VERIFYING = "(verifying)"
_MODULE_LOCKS: dict[str, Any] = getattr(_bootstrap, "_module_locks", {})
_FIND_AND_LOAD = _bootstrap._find_and_load.__code__  # type: ignore[attr-defined]


class _Thread(threading.local):
    inside: str | None = None  # The kernel whose call is under way.
    returned = 0  # How many witnessed calls have returned.


_thread = _Thread()


class EntryPoint:
    def __init__(
        self, kernel: str, direction: str, name: str, function: Any, origin: Callable[[], dict[str, Any]]
    ) -> None:
        self.kernel, self.direction, self.name, self.function = kernel, direction, name, function
        self._origin = functools.cache(origin)
        # PyTorch can hand its own operator over to FA3 or FA4. The call is then theirs alone.
        self._delegates = name.startswith("aten::")
        self._verify = bool(events.SETTINGS.get("verify"))
        self._record = bool(events.SETTINGS.get("record"))
        self._check: Any = None
        self._recorder: Any = None

    def call(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        outer = _thread.inside
        if outer in (self.kernel, _VERIFYING):  # One entry point reached through another is one call.
            return function(*args, **kwargs)
        try:
            device = tensors.device_of(args, kwargs)
        except Exception as error:
            device = None
            report_fault(self.name, error)
        if device is None:
            return function(*args, **kwargs)
        verdict = self._verifying(self._begin_check, args, kwargs) if self._verify else None
        if isinstance(verdict, tuple) and verdict[0] == "wrong":  # Bad offsets: the call may never return.
            self._count(device, verdict, returned=False)
            verdict = None
        _thread.inside, before = self.kernel, _thread.returned
        try:
            result = function(*args, **kwargs)
        finally:
            _thread.inside = outer
        if not (self._delegates and _thread.returned != before):
            self._count(device, self._verifying(verdict, result) if callable(verdict) else verdict)
            if self._record and not (_MODULE_LOCKS and _is_importing()):
                self._record_call(args, kwargs)
        _thread.returned += 1
        return result

    def wrap(self, function: Any, *, traceable: bool = False) -> Any:
        """torch.compile may trace through a `traceable` function, and its calls are then not seen."""
        call = self.call

        @functools.wraps(function)
        def witnessed(*args: Any, **kwargs: Any) -> Any:
            if tensors.is_compiling():
                if traceable:
                    return function(*args, **kwargs)
                return tensors.torch.compiler.disable(call)(function, args, kwargs)
            return call(function, args, kwargs)

        return witnessed

    def _begin_check(self, args: Arguments, kwargs: Keywords) -> Any:
        if self._check is None:
            from . import checking

            self._check = checking.watch(self.kernel, self.name, self.direction, self.function)
        return self._check(args, kwargs)

    def _record_call(self, args: Arguments, kwargs: Keywords) -> None:
        try:
            if self._recorder is None and tensors.torch is not None:
                from .recorder import Recorder

                self._recorder = Recorder(self.kernel, self.name, self.direction, self.function)
            if self._recorder:
                self._recorder.count(args, kwargs)
        except Exception as error:
            report_fault(self.name, error)

    def _verifying(self, step: Callable[..., Any], *arguments: Any) -> Any:
        outer, _thread.inside = _thread.inside, _VERIFYING
        try:
            return step(*arguments)
        except Exception as error:
            return "unverified", f"the check itself failed: {type(error).__name__}: {str(error)[:120]}"
        finally:
            _thread.inside = outer

    def _count(self, device: int, verdict: tuple[str, str] | None, returned: bool = True) -> None:
        try:
            number, phase = attempts.current[0], attempts.current[1]
            if verdict and verdict[0] == "wrong":
                from . import checking

                checking.report_wrong(self.kernel, self.name, attempts.label(number), verdict[1])
                verdict = "wrong", ""
            importing, rank = bool(_MODULE_LOCKS) and _is_importing(), ranks.rank()
            key = self, number, phase, importing, device, rank, verdict, returned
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
                verdict=verdict,
                origin=self._origin(),
                **tensors.describe(device),
            )
            page[place] += 1
        except Exception as error:
            report_fault(self.name, error)


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code is not _FIND_AND_LOAD:
        frame = frame.f_back
    return frame is not None


_faulty: set[str] = set()


def report_fault(what: str, error: Exception) -> None:
    """Once for each entry point. A call that is not counted can fail a run, and never pass one."""
    if what not in _faulty:
        _faulty.add(what)
        with contextlib.suppress(Exception):
            events.write("unwatched", reason=f"{what} could not be watched: {type(error).__name__}: {error}")
