"""Threads of ours that the job does not notice."""

import _thread
import signal
from collections.abc import Callable


def start(work: Callable[[], None]) -> None:
    """Not a `threading.Thread`, which the job would count. It inherits the mask: signals are the job's."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
