"""Turn the signals that ask a process to end into an exception."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from attn_qa.errors import Interrupted


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raise Interrupted on SIGINT, SIGTERM, SIGHUP and SIGQUIT, so that clean-up runs for all four."""

    def interrupt(number: int, frame: object) -> NoReturn:
        raise Interrupted(number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup must keep working.
        numbers.append(signal.SIGHUP)
    with handling(numbers, interrupt):
        yield


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
