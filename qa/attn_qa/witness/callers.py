"""Which lines of the user's program ask for a kernel, and with which dtype."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
import threading
from collections import Counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import events, tensors

if TYPE_CHECKING:
    from .calls import EntryPoint

_FIRST_CALLS = 64  # Walking the stack is slow, so later calls are looked at ever more rarely.
_MOST_LINES = 20
_is_own: dict[str, bool] = {}  # By file.


class Callers:
    """Of one entry point."""

    def __init__(self, point: EntryPoint) -> None:
        self._point = point
        self._calls: Counter[object] = Counter()
        self._reported: set[object] = set()

    def note(self, device: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        dtype = tensors.dtype_of(args, kwargs)
        count = self._calls[device, dtype] = self._calls[device, dtype] + 1
        is_due = count <= _FIRST_CALLS or count.bit_count() == 1
        if not is_due or (count > 1 and len(self._reported) >= _MOST_LINES):
            return
        point, line = self._point, calling_line()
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


def calling_line() -> str | None:
    """The innermost line outside every library. For autograd's own threads it is the main thread's."""
    return _first_own(sys._getframe()) or _first_own(
        sys._current_frames().get(threading.main_thread().ident or 0)
    )


def _first_own(frame: FrameType | None) -> str | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if (is_own := _is_own.get(file)) is None:
            is_generated = str(frame.f_globals.get("__name__")).startswith("torch.")
            is_own = _is_own[file] = not (is_generated or file.startswith(_library_paths()))
        if is_own:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def _library_paths() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), sysconfig.get_path("stdlib"), os.path.dirname(__file__)]
    if tensors.torch is not None:  # It may be an image's, which a venv only borrows.
        package = os.path.dirname(tensors.torch.__file__)
        folders.append(os.path.dirname(package) if package.endswith("-packages/torch") else package)
    return (*folders, "<frozen", "<eval_with_key")
