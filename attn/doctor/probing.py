"""Ask questions of another interpreter, and survive whatever it does."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attn.doctor import probe
from attn.doctor.report import Record
from attn.masking import masked

_GRACE_SECONDS = 5  # for a probe to notice its own timeout, and say where it hung


class CannotExamine(Exception):
    """Not even the list of installed packages could be had."""


class Failure(NamedTuple):
    how: Literal["error", "crash", "hang"]
    cause: str


class Distribution(Record):
    name: str
    version: str
    origin: str | None
    has_utils: bool
    missing: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()

    @property
    def in_fa4_stack(self) -> bool:
        return self.name.startswith(probe.FA4_STACK)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class SharedFiles(Record):
    owners: list[str]
    identical: bool
    files: list[str]


class Inventory(Record):
    python_version: str
    distributions: dict[str, Distribution]
    shared: list[SharedFiles]

    @property
    def kernel_packages(self) -> dict[str, Distribution]:
        found = sorted(name for name in self.distributions if name.startswith(probe.KERNEL_PACKAGES))
        return {name: self.distributions[name] for name in found}

    @property
    def audited(self) -> list[Distribution]:
        """Those whose files were compared with their RECORD."""
        return [item for name, item in sorted(self.distributions.items()) if name.startswith(probe.AUDITED)]

    @property
    def versions(self) -> dict[str, str]:
        return {name: item.version for name, item in self.kernel_packages.items()}


@dataclass(frozen=True)
class Prober:
    python: str
    timeout: float

    def inventory(self) -> Inventory:
        answer = self.ask("inventory")
        if isinstance(answer, Failure):
            raise CannotExamine(f"{self.python} could not list its packages: {answer.cause}")
        return Inventory.model_validate(answer)

    def ask(self, question: str, *arguments: str) -> dict[str, Any] | Failure:
        with tempfile.TemporaryDirectory(prefix="attn-doctor-") as folder:
            file = Path(folder, "answer.json")
            command = [self.python, probe.__file__, str(file), str(self.timeout), question, *arguments]
            status, output = _run(command, self.timeout + _GRACE_SECONDS)
            if status == 0 and file.exists():
                answer = json.loads(file.read_bytes())
                return (
                    Failure("error", masked(answer["error"])) if "error" in answer else dict(answer["facts"])
                )
        # faulthandler lists the innermost frame first.
        frame = re.search(r'File "(/[^"]+)", line (\d+) in', output)
        where = f" at {frame[1]}:{frame[2]}" if frame else ""
        if status is None or re.search(r"^Timeout \(", output, re.MULTILINE):
            return Failure("hang", f"no answer in {self.timeout:g} s{where}")
        if status < 0:
            return Failure("crash", f"killed by signal {-status} ({signal.strsignal(-status)}){where}")
        last_line = output.strip().rpartition("\n")[2]
        return Failure("crash", f"left with status {status} and no answer: {last_line or 'no output'}")

    def driver(self) -> str | Failure | None:
        """The NVIDIA driver's version, or None on a machine without one."""
        if (program := shutil.which("nvidia-smi")) is None:
            return None
        status, output = _run([program, "--query-gpu=driver_version", "--format=csv,noheader"], self.timeout)
        if status is None:
            return Failure("hang", f"no answer in {self.timeout:g} s")
        first_line = output.strip().partition("\n")[0]
        return first_line if status == 0 and first_line else Failure("error", first_line or "no output")


def _run(command: Sequence[str], timeout: float) -> tuple[int | None, str]:
    """The exit status, None after a timeout, and the output. Nothing that it started is left running."""
    with tempfile.TemporaryFile() as log:  # a pipe would stay open in any process that the command left
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return 126, str(error)
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver cannot die
                process.wait(_GRACE_SECONDS)
        log.seek(0)
        return status, masked(log.read().decode(errors="replace"))
