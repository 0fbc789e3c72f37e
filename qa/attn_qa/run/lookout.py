"""Look at a command's processes from outside, for what no witness inside them can report."""

import contextlib
import itertools
import os
import shlex
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from attn_qa.witness.events import ALARM_FILE, RUN_VARIABLE

_INTERVAL_SECONDS = 0.1  # Importing torch takes several of these.
_GLANCES = 10  # In each interval, until a CUDA context is seen: a tiny program holds its own for 30 ms.
_GRACE_SECONDS = 5  # For helpers, such as compile workers, that end when they see their parent gone.
_TORCH = b"/libtorch_python"
_CUDA_CONTEXT = b"/dev/nvidia-uvm"  # The driver maps it when a context is made, and not when it starts.


class Lookout:
    """A watched process maps the run's alarm file. One that maps torch and not that file is unwatched."""

    def __init__(self, folder: Path) -> None:
        self.saw_cuda_context = False
        self._folder = str(folder)
        self._mark = os.fsencode(f"{folder.name}/{ALARM_FILE}")
        self._met = set(psutil.pids())
        self._own: dict[int, psutil.Process] = {}
        self._watched: dict[int, object] = {}  # With what an exec that loses the witness would change.
        self._unwatched: dict[int, str] = {}
        self._left_running: list[str] = []

    @property
    def unwatched(self) -> set[str]:
        return {
            *(f"a process ran without the witness: {name}" for name in self._unwatched.values()),
            *(f"a process outlived the command: {name}" for name in self._left_running),
        }

    @contextlib.contextmanager
    def looking(self, *, for_cuda: bool) -> Iterator[None]:
        done = threading.Event()

        def keep_looking() -> None:
            while not done.is_set():
                for _ in range(_GLANCES):
                    if not done.wait(_INTERVAL_SECONDS / _GLANCES) and for_cuda and not self.saw_cuda_context:
                        self._examine_all(self._own.keys() - self._watched.keys(), for_cuda)
                self._look(for_cuda)

        thread = threading.Thread(target=keep_looking, daemon=True)
        # Signals are the main thread's, which may be waiting for them. A thread inherits its mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            yield
        finally:
            done.set()
            thread.join()

    def wait_for_stragglers(self) -> None:
        """A job that a script put in the background may still call a kernel."""
        deadline = time.monotonic() + _GRACE_SECONDS
        self._look(for_cuda=False)
        while time.monotonic() < deadline and self._stragglers():
            time.sleep(_INTERVAL_SECONDS)
            self._look(for_cuda=False)
        self._left_running = self._stragglers()

    def _look(self, for_cuda: bool) -> None:
        self._find_new_processes()
        self._examine_all(self._own, for_cuda)

    def _examine_all(self, pids: Iterable[int], for_cuda: bool) -> None:
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                self._examine(self._own[pid], for_cuda)

    def _find_new_processes(self) -> None:
        alive = set(psutil.pids())
        self._own = {pid: process for pid, process in self._own.items() if pid in alive}
        ancestors = {os.getpid(), *self._own}
        for pid in alive - self._met:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                descends = any(parent.pid in ancestors for parent in process.parents())
                if descends or process.environ().get(RUN_VARIABLE) == self._folder:
                    self._own[pid] = process
        self._met = alive

    def _examine(self, process: psutil.Process, for_cuda: bool) -> None:
        pid, words = process.pid, process.cmdline()
        try:
            start = words, Path(f"/proc/{pid}/environ").read_bytes()
            if self._watched.get(pid) == start and (self.saw_cuda_context or not for_cuda):
                return
            mapped = _mapped_files(pid)
        except PermissionError:  # Another user's, who cannot read the run's folder either.
            if words and os.path.basename(words[0]).startswith("python"):
                self._unwatched[pid] = _name(words)
            return
        self.saw_cuda_context |= _CUDA_CONTEXT in mapped
        if self._mark in mapped:
            self._watched[pid] = start
            self._unwatched.pop(pid, None)  # A .pth file imported torch before the witness started.
        elif self._watched.get(pid) == start:  # Python lets go of the file as it ends, and keeps torch.
            return
        elif _TORCH in mapped and _TORCH in (again := _mapped_files(pid)) and self._mark not in again:
            # Read twice, since a process that is ending may have its list cut short.
            self._unwatched[pid] = _name(words)

    def _stragglers(self) -> list[str]:
        """Not a daemon, such as ssh-agent, that has left our session and is no Python."""
        names = []
        for pid, process in self._own.items():
            with contextlib.suppress(psutil.Error, OSError):
                mapped = _mapped_files(pid)  # A zombie has none.
                if self._mark in mapped or _TORCH in mapped or (mapped and os.getsid(pid) == os.getsid(0)):
                    names.append(_name(process.cmdline()))
        return names


def _mapped_files(pid: int) -> bytes:
    # Not psutil's memory_maps, which has the kernel walk every page of a large job.
    return Path(f"/proc/{pid}/maps").read_bytes()


def _name(words: list[str]) -> str:
    """The program, its options and its script: the same in every run."""
    program, *arguments = words or ["(unknown)"]
    options = list(itertools.takewhile(lambda word: word.startswith("-"), arguments))
    script = [] if options[-1:] == ["-c"] else arguments[len(options) :][:1]
    return shlex.join([os.path.basename(program), *options, *script])
