"""Which lines of the user's program ask for a kernel, and with which dtype."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from typing import TYPE_CHECKING, Any

from . import events, tensors

if TYPE_CHECKING:
    from .calls import EntryPoint

_FIRST_CALLS = 64  # Walking the stack is slow, so later calls are looked at ever more rarely.
_MOST_LINES = 20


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
    """The innermost line outside every library. Autograd's own threads have no such line."""
    libraries = _library_paths()
    if tensors.torch is not None:
        libraries += (os.path.dirname(tensors.torch.__file__),)
    for start in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        for frame, line in traceback.walk_stack(start):
            is_generated = str(frame.f_globals.get("__name__")).startswith("torch.")
            if not (is_generated or frame.f_code.co_filename.startswith(libraries)):
                return f"{frame.f_code.co_filename}:{line}"
    return None


@functools.cache
def _library_paths() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), sysconfig.get_path("stdlib"), os.path.dirname(__file__))
    return (*folders, "<frozen", "<eval_with_key")
