"""Hand calls to the verifier, and report a wrong answer with the line that asked for it."""

import functools
import os
import site
import sys
import sysconfig
import threading
import traceback
from typing import Any

from . import events, ranks, tensors
from .families.family import Family

_REPORTED = 20  # In one process. The rest are only counted.
_reports = iter(range(_REPORTED))


def watch(family: Family | None, entry: str, function: Any) -> Any:
    if tensors.torch is None:
        return lambda args, kwargs: ("", ("unverified", "torch was not imported"))
    return _verifier().watch(family, entry, function)


@functools.cache
def _verifier() -> Any:
    from .verify import Verifier

    return Verifier(events.SETTINGS.get("save_faults"))


def report_wrong(kernel: str, entry: str, attempt: str | None, detail: str) -> None:
    if next(_reports, None) is not None:
        fields = {"kernel": kernel, "entry": entry, "detail": detail, "line": _calling_line()}
        events.write("wrong", attempt=attempt, rank=ranks.rank()[0], **fields)


def _calling_line() -> str | None:
    """The innermost line outside every library. Autograd's own threads have no such line."""
    libraries = (*site.getsitepackages(), sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<frozen")
    libraries += (os.path.dirname(tensors.torch.__file__),)
    for start in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        for frame, line in traceback.walk_stack(start):
            if not frame.f_code.co_filename.startswith(libraries):
                return f"{frame.f_code.co_filename}:{line}"
    return None
