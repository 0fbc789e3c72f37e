"""Run the user's command as though nothing stood between: the same streams, signals and exit status."""

import ctypes
import signal
import subprocess
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit status as a shell gives it. Raises OSError if the command cannot start."""
    waited = _PASSED_ON | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # The one signal that cannot be passed on.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = subprocess.Popen(command, env=variables, close_fds=False, preexec_fn=in_child)
        while child.poll() is None:
            received = signal.sigwaitinfo(waited)
            # Ctrl-C comes from no process, and the terminal has sent it to the command too.
            typed = received.si_code > 0 and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if received.si_signo in _PASSED_ON and not typed:
                child.send_signal(received.si_signo)
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):  # Those meant for a command that has ended.
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
