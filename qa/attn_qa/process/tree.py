"""A command's processes, none of which may outlive it or attn-qa."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from attn_qa.errors import QaError
from attn_qa.process import descendants
from attn_qa.process.signals import handling

# Its input ends only if attn-qa dies without cleaning up. Until then it is an idle shell, and costs nothing.
_WATCHDOG = 'while read -r line; do seen=$line; done; exec "$@" $seen'


class ProcessTree:
    """Starts the command. Leaving the block kills whatever is left of it."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self._mark = f"ATTN_QA_TREE_{uuid.uuid4().hex}"
        self._started: dict[int, float] = {}
        self._killed = False
        with contextlib.ExitStack() as stack:
            self._output, writer = os.pipe()
            stack.callback(os.close, self._output)
            with open(writer, "wb") as output:
                self._watchdog = stack.enter_context(self._start_watchdog())
                try:
                    self.root = subprocess.Popen(
                        command,
                        env={**env, self._mark: "1"},
                        cwd=cwd,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                except OSError as error:
                    raise QaError(f"cannot start {command[0]}: {error}") from error
            self._process = psutil.Process(self.root.pid)
            self._note([self._process])
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._output, selectors.EVENT_READ)
            self._resources = stack.pop_all()

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", sys.executable, descendants.__file__, self._mark],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # Or the command would die of a closed pipe, before its children could be found through it.
            pass_fds=[self._output],
            start_new_session=True,
        )

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(self, *error: object) -> None:
        with self._resources:
            self.kill()

    def read(self, seconds: float) -> bytes:
        if time.monotonic() - self._noted > 1:
            self._note_descendants()
        if not self._selector.select(seconds):
            return b""
        chunk = os.read(self._output, 1 << 16)
        if not chunk:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(seconds)
        return chunk

    def kill(self) -> None:
        if self._killed:
            return
        # A second Ctrl-C must not cut the clean-up short.
        with handling([signal.SIGINT, signal.SIGTERM], lambda number, frame: None):
            descendants.kill_all(self._mark, self._started)
            self.root.poll()
            self._watchdog.kill()
            self._killed = True

    def _note_descendants(self) -> None:
        """While their parents live, since nothing else may tell an orphan from a stranger."""
        for pid in self._started.keys() - {self.root.pid, *psutil.pids()}:
            del self._started[pid]
        with contextlib.suppress(psutil.Error):
            self._note(self._process.children(recursive=True))

    def _note(self, processes: Sequence[psutil.Process]) -> None:
        self._noted = time.monotonic()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._started[process.pid] = process.create_time()
        assert self._watchdog.stdin is not None
        line = " ".join(f"{pid}:{start:.2f}" for pid, start in self._started.items())
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{line}\n".encode())
