"""Find and kill all that a command has started.

The watchdog runs this file by its path once attn-qa has died, so it imports nothing of attn_qa.
"""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping

import psutil

_KILL_SECONDS = 10  # A process inside a GPU driver call may never end.
_CLOCK_DRIFT_SECONDS = 2  # Start times are worked out from the wall clock, which may be adjusted.


def kill_all(mark: str, started: Mapping[int, float]) -> None:
    """`started` gives the start time of each process that was seen, the command's own first."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (alive := _alive(mark, started)) and time.monotonic() < deadline:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _alive(mark: str, started: Mapping[int, float]) -> list[psutil.Process]:
    """A descendant can leave the session, outlive its parent or drop its variables, so try every sign."""
    session, since = next(iter(started.items()), (None, 0.0))
    found, others = [], defaultdict(list)
    with contextlib.suppress(psutil.Error):
        if session and not _was_seen(psutil.Process(session), started):
            session = None  # Its number has gone to a stranger.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            process = psutil.Process(pid)
            if process.create_time() < since - _CLOCK_DRIFT_SECONDS or _has_ended(process):
                continue
            if _was_seen(process, started) or os.getsid(pid) == session or _carries(process, mark):
                found.append(process)
            else:
                others[process.ppid()].append(process)
    for process in found:  # Children join the list as it is walked.
        found += others.pop(process.pid, [])
    return found


def _was_seen(process: psutil.Process, started: Mapping[int, float]) -> bool:
    return abs(process.create_time() - started.get(process.pid, 0)) <= _CLOCK_DRIFT_SECONDS


def _has_ended(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_ZOMBIE


def _carries(process: psutil.Process, mark: str) -> bool:
    try:
        return mark in process.environ()
    except psutil.AccessDenied:
        return False


if __name__ == "__main__":
    pairs = (word.split(":") for word in sys.argv[2:])
    kill_all(sys.argv[1], {int(pid): float(start) for pid, start in pairs})
