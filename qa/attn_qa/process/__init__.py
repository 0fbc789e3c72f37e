"""Run a command with progress and a log, and leave none of its processes behind."""

import contextlib
import os
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa import files, masking
from attn_qa.errors import QaError
from attn_qa.process.signals import interruptible
from attn_qa.process.terminal import (
    Echo,
    escape_unencodable,
    guarded_output,
    is_ready,
    say,
    spell_out,
    unguarded,
)
from attn_qa.process.tree import ProcessTree

__all__ = [
    "CommandFailed",
    "Finished",
    "guarded_output",
    "interruptible",
    "run",
    "say",
    "spell_out",
    "unguarded",
]

PROGRESS_SECONDS = 10
TAIL_LINES = 30
_KEPT_BYTES = 8 << 20
_COMPILER_ERROR = re.compile(r"\b(error|fatal)\s*:|^\s*Killed$")

escape_unencodable()  # Here, since every command and nox target imports this before it prints.


@dataclass(frozen=True)
class Finished:
    command: tuple[str, ...]
    returncode: int
    output: str  # The end of stdout and stderr together. It is for parsing, so nothing in it is masked.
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
        super().__init__(masking.mask(message))
        self.finished = finished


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
    variables = os.environ if env is None else env
    masking.learn_command(words)
    masking.learn_variables(variables)
    started = time.monotonic()
    with interruptible(), tempfile.SpooledTemporaryFile(_KEPT_BYTES) as backlog:
        shown = Echo(backlog, colours=_wants_colours(words, variables)) if echo else None
        with (
            contextlib.closing(_Output(title, log, shown)) as output,
            ProcessTree(words, variables, cwd) as tree,
        ):
            timed_out = False
            while tree.root.poll() is None:
                if timed_out := timeout is not None and time.monotonic() - started > timeout:
                    break
                output.add(tree.read(0.1))
            tree.kill()
            while chunk := tree.read(0):
                output.add(chunk)
        seconds = time.monotonic() - started
        if shown:
            shown.show(wait=True)
    finished = Finished(words, tree.root.returncode, output.kept.decode(errors="replace"), seconds, timed_out)
    if check and not finished.ok:
        raise CommandFailed(title, finished, log)
    return finished


def _wants_colours(words: Sequence[str], variables: Mapping[str, str]) -> bool:
    forced = "--color=yes" in words or variables.get("FORCE_COLOR") or variables.get("PY_COLORS") == "1"
    return bool(forced) or sys.stdout.isatty()


class _Output:
    def __init__(self, title: str, log: Path | None, echo: Echo | None) -> None:
        self.kept = bytearray()
        self._title, self._echo = title, echo
        self._copies = [copy for copy in (log and files.Log(log), echo) if copy]
        self._started = self._shown = time.monotonic()

    def add(self, chunk: bytes) -> None:
        self.kept += chunk
        del self.kept[:-_KEPT_BYTES]
        for copy in self._copies:
            copy.add(chunk)
        now = time.monotonic()
        if not self._echo and now - self._shown > PROGRESS_SECONDS and is_ready(sys.stderr):
            self._shown = now
            last_line = self.kept[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
            say(f"{self._title} ({now - self._started:.0f} s) {masking.mask(last_line)[:120]}")

    def close(self) -> None:
        for copy in self._copies:
            copy.add(b"", last=True)
