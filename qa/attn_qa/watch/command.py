"""Run the user's command as though nothing stood between: the same streams, signals and exit status."""

import atexit
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_DELIVERY_SECONDS = 0.2


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit status as a shell gives it. Raises OSError if the command cannot start."""
    waited = _PASSED_ON | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # The one signal that cannot be passed on.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        with contextlib.closing(_Bystander()) as bystander:
            child = subprocess.Popen(command, env=variables, close_fds=False, preexec_fn=in_child)
            while child.poll() is None:
                received = signal.sigwaitinfo(waited)
                if received.si_signo not in _PASSED_ON:
                    continue
                if not (bystander.got(received.si_signo) and os.getpgid(child.pid) == os.getpgrp()):
                    child.send_signal(received.si_signo)
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):  # Those meant for a command that has ended.
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if child.returncode == -signal.SIGINT:
        atexit.register(_die_of_interrupt)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


class _Bystander:
    """An idle process beside the command. A signal that ends it went to the whole group, and not to us alone.

    The kernel does not say which it was, and the command must not get a signal twice.
    """

    def __init__(self) -> None:
        self._received: set[int] = set()
        self._process = self._start()

    def got(self, number: int) -> bool:
        if number not in self._received:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._received.add(-self._process.wait(_DELIVERY_SECONDS))
                self.close()
                self._process = self._start()
        found = number in self._received
        self._received.discard(number)
        return found

    def close(self) -> None:
        with self._process:
            self._process.kill()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        def in_child() -> None:
            # SIGQUIT must leave no core. Only a limit of 1 also stops a dump into a pipe.
            size = int(resource.getrlimit(resource.RLIMIT_CORE)[1] != 0)
            resource.setrlimit(resource.RLIMIT_CORE, (size, size))
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={}, preexec_fn=in_child
        )


def _die_of_interrupt() -> None:
    """As the command did, once the report is out. A shell does not leave its loop for status 130."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
