"""Which lines of the user's program ask for a kernel, and with which dtype."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
import threading
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from . import events, tensors

if TYPE_CHECKING:
    from .calls import EntryPoint

_FIRST_CALLS = 64  # Walking the stack is slow, so later calls are looked at ever more rarely.
_MOST_LINES = 20
_is_own: dict[str, bool] = {}  # By file.

Place = tuple[CodeType, int]
"""Code, and an instruction's offset in it. To find its line takes longer, and is seldom needed."""


class Callers:
    """Of one entry point."""

    def __init__(self, point: EntryPoint) -> None:
        self._point = point
        self._calls: dict[object, int] = {}
        self._reported: set[object] = set()

    def is_due(self, device: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """It is asked about every call."""
        key = device, tensors.dtype_of(args, kwargs)
        count = self._calls[key] = self._calls.get(key, 0) + 1
        if count > _FIRST_CALLS and count & (count - 1):
            return False
        return count == 1 or len(self._reported) < _MOST_LINES

    def note(self, device: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        point, dtype, line = self._point, tensors.dtype_of(args, kwargs), line_of(Places().of_this_call())
        if (device, dtype, line) in self._reported:
            return
        self._reported.add((device, dtype, line))
        why_chosen = point.family and point.family.why_chosen
        described = tensors.describe(device)
        events.write(
            "caller",
            kernel=point.kernel,
            origin=point.origin(),
            device=described["device_name"] or described["device"],
            dtype=dtype and str(dtype).removeprefix("torch."),
            line=line,
            reasons=why_chosen(point.name, args, kwargs) if why_chosen else [],
        )


class Places:
    """Finds the innermost place outside every library. For autograd's own threads it is the main thread's."""

    def __init__(self) -> None:
        self._depth = 0
        self._last: Place | None = None
        self._last_of_main_thread: Place | None = None

    def of_this_call(self) -> Place | None:
        """A stack is not walked again while its last place is still at the same depth.

        A place that comes again is then the same object.
        """
        if last := self._last:
            try:
                frame = sys._getframe(self._depth)
            except ValueError:  # The stack is not that deep.
                pass
            else:
                if frame.f_code is last[0] and frame.f_lasti == last[1]:
                    return last
        place, self._depth = _first_own(sys._getframe())
        self._last = place
        if place:
            return place
        place = _first_own(sys._current_frames().get(threading.main_thread().ident or 0))[0]
        last = self._last_of_main_thread
        if place and last and place[0] is last[0] and place[1] == last[1]:
            return last
        self._last_of_main_thread = place
        return place


def line_of(place: Place | None) -> str | None:
    if place is None:
        return None
    code, offset = place
    numbers = (number for start, end, number in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(numbers, code.co_firstlineno)}"


def _first_own(frame: FrameType | None) -> tuple[Place | None, int]:
    """And how many frames further out it is."""
    depth = 0
    while frame is not None:
        file = frame.f_code.co_filename
        if (is_own := _is_own.get(file)) is None:
            is_generated = str(frame.f_globals.get("__name__")).startswith("torch.")
            is_own = _is_own[file] = not (is_generated or file.startswith(_library_paths()))
        if is_own:
            return (frame.f_code, frame.f_lasti), depth
        frame, depth = frame.f_back, depth + 1
    return None, 0


def _library_paths() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), sysconfig.get_path("stdlib"), os.path.dirname(__file__)]
    if tensors.torch is not None:  # It may be an image's, which a venv only borrows.
        package = os.path.dirname(tensors.torch.__file__)
        folders.append(os.path.dirname(package) if package.endswith("-packages/torch") else package)
    return (*folders, "<frozen", "<eval_with_key")
