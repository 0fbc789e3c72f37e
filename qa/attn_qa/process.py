"""Run a command with progress and a log, and leave none of its processes behind."""

import codecs
import contextlib
import ctypes
import os
import re
import selectors
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from attn_qa.errors import Interrupted, QaError

PROGRESS_SECONDS = 10
TAIL_LINES = 30
_KEPT_BYTES = 8 << 20
_PR_SET_PDEATHSIG = 1
_COMPILER_ERROR = re.compile(r"\b(error|fatal)\s*:|^\s*Killed$")


@dataclass(frozen=True)
class Finished:
    command: tuple[str, ...]
    returncode: int
    output: str  # The end of stdout and stderr together.
    seconds: float
    timed_out: bool

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out

    @property
    def tail(self) -> str:
        return "\n".join(self.output.splitlines()[-TAIL_LINES:])

    @property
    def first_errors(self) -> list[str]:
        """From above the tail: a build tool's traceback pushes the compiler's own message out of it."""
        earlier = self.output.splitlines()[:-TAIL_LINES]
        return [*dict.fromkeys(filter(_COMPILER_ERROR.search, earlier))][:3]

    @property
    def ending(self) -> str:
        if self.timed_out:
            return f"timed out after {self.seconds:.0f} s"
        if self.returncode < 0:
            return f"was killed by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"
        return f"exited with status {self.returncode}"


class CommandFailed(QaError):
    def __init__(self, title: str, finished: Finished, log: Path | None) -> None:
        earlier = [*errors, "..."] if (errors := finished.first_errors) else []
        command = f"command: {shlex.join(finished.command)}"
        lines = [f"{title} {finished.ending}:", *earlier, finished.tail, command]
        message = "\n".join([*lines, f"full log: {log}"] if log else lines)
        # It goes into the result file, which CI uploads, and a mirror's address may hold a token.
        super().__init__(re.sub(r"(?<=://)[^/\s]+@", "****@", message))
        self.finished = finished


def say(message: str) -> None:
    """Show progress. It goes to stderr, since stdout may hold a command's JSON."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raise Interrupted on SIGINT, SIGTERM and SIGHUP, so that clean-up runs for all three."""

    def interrupt(number: int, frame: object) -> NoReturn:
        raise Interrupted(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup must keep working.
        numbers.append(signal.SIGHUP)
    with _handling(numbers, interrupt):
        yield


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def run(
    command: Sequence[str | Path],
    *,
    title: str,
    log: Path | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    echo: bool = False,
    check: bool = True,
) -> Finished:
    """Run `command`, appending its output to `log`. `env` replaces the variables.

    The output is shown with `echo`. Otherwise `title` and the last line appear every few seconds.
    With `check`, a failure raises CommandFailed, which holds the tail and the command.
    """
    words = tuple(map(str, command))
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        stack.enter_context(interruptible())
        output = _Output(title, log, echo)
        tree = _Tree(words, os.environ if env is None else env, cwd)
        stack.callback(tree.close)
        timed_out = False
        while tree.root.poll() is None and not timed_out:
            output.add(tree.read(0.1))
            timed_out = timeout is not None and time.monotonic() - started > timeout
        tree.kill()
        while chunk := tree.read(0):
            output.add(chunk)
    text = output.kept.decode(errors="replace")
    finished = Finished(words, tree.root.returncode, text, time.monotonic() - started, timed_out)
    if check and not finished.ok:
        raise CommandFailed(title, finished, log)
    return finished


class _Output:
    def __init__(self, title: str, log: Path | None, echo: bool) -> None:
        self.kept = bytearray()
        self._title, self._log, self._echo = title, log, echo
        self._started = self._shown = time.monotonic()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A read can end inside a character.
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)

    def add(self, chunk: bytes) -> None:
        self.kept += chunk
        del self.kept[:-_KEPT_BYTES]
        if chunk and self._log:
            with self._log.open("ab") as file:
                file.write(chunk)
        now = time.monotonic()
        if self._echo:
            print(self._decoder.decode(chunk), end="", flush=True)
        elif now - self._shown > PROGRESS_SECONDS:
            self._shown = now
            last_line = self.kept[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
            say(f"{self._title} ({now - self._started:.0f} s) {last_line[:120]}")


class _Tree:
    """A process and all that it starts.

    A descendant can leave the process group, outlive its parent or drop its variables. So it is looked for
    in three ways: by session, by ancestry while the command runs, and by a variable that it inherits.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self._mark = f"ATTN_QA_TREE_{uuid.uuid4().hex}"
        try:
            self.root = subprocess.Popen(
                command,
                env={**env, self._mark: "1"},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_end_with_parent(),
            )
        except OSError as error:
            raise QaError(f"cannot start {command[0]}: {error}") from error
        assert self.root.stdout is not None
        self._pipe = self.root.stdout
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._pipe, selectors.EVENT_READ)
        self._process = psutil.Process(self.root.pid)
        self._seen: set[psutil.Process] = set()
        self._looked = time.monotonic()
        self._killed = False

    def read(self, seconds: float) -> bytes:
        if time.monotonic() - self._looked > 1:
            self._note_descendants()
        if not self._selector.select(seconds):
            return b""
        chunk = os.read(self._pipe.fileno(), 1 << 16)
        if not chunk:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(seconds)
        return chunk

    def _note_descendants(self) -> None:
        self._looked = time.monotonic()
        with contextlib.suppress(psutil.Error):
            self._seen.update(self._process.children(recursive=True))

    def _alive(self) -> Iterator[psutil.Process]:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                process = psutil.Process(pid)
                ours = process in self._seen or os.getsid(pid) == self.root.pid
                if not ours and process.create_time() >= self._process.create_time():
                    ours = self._mark in process.environ()
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    def kill(self) -> None:
        if self._killed:
            return
        # A second Ctrl-C must not cut the clean-up short.
        with _handling([signal.SIGINT, signal.SIGTERM], lambda number, frame: None):
            self._note_descendants()
            deadline = time.monotonic() + 10  # A process inside a GPU driver call may never end.
            while (alive := list(self._alive())) and time.monotonic() < deadline:
                for process in alive:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.01)
            self.root.poll()
            self._killed = True

    def close(self) -> None:
        self.kill()
        self._selector.close()
        self._pipe.close()


def _end_with_parent() -> Callable[[], object] | None:
    """Have Linux kill the child when this process is killed outright and cannot clean up."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
