"""One environment's process, which runs witness/replay. A kernel may crash it or hang it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attn_qa import files, masking
from attn_qa.run import witnessing

SERVER = f"from {witnessing.PACKAGE}.replay.server import serve; serve()"


@dataclass(frozen=True)
class Target:
    """An environment that is ready to run."""

    label: str
    python: Path
    variables: Mapping[str, str]
    generation: str
    hub_kernel: tuple[str, str] | None = None  # A repository and its revision.
    versions: dict[str, str] = field(default_factory=dict)
    concessions: tuple[str, ...] = ()


class Lost(Exception):
    """The process ended, or gave no answer in time."""


class Worker:
    """Starts at once, so that several can import torch together. `folder` holds a copy of the witness."""

    def __init__(self, target: Target, folder: Path, log: Path, timeout: float) -> None:
        masking.learn_variables(target.variables)
        self._log, self._timeout = files.Log(log), timeout
        # Its output reaches the log through us, to be masked. A pipe could fill while we wait for an answer.
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._logged = 0  # What follows belongs to the request that is under way.
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(timeout)
        self._answers = self._channel.makefile("rb")
        # Empty at first, so that compiling counts towards the first call. A repeat then finds it full.
        cache = {
            "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(folder / "kernels" / target.label),
        }
        with theirs:
            self._process = subprocess.Popen(
                [target.python, "-c", SERVER, str(theirs.fileno())],
                env={**cache, **target.variables},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request: str, **arguments: object) -> dict[str, Any]:
        try:
            self._channel.sendall(json.dumps([request, arguments]).encode() + b"\n")
            if line := self._answers.readline():
                self._copy_output()
                return dict(json.loads(line))
        except TimeoutError:
            self.close()
            raise Lost(f"no answer in {self._timeout:g} s") from None
        except ConnectionError:
            pass
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # It closes the socket before it prints why.
        lines = (
            os.pread(self._output.fileno(), 1 << 20, self._logged)
            .decode(errors="replace")
            .strip()
            .splitlines()
        )
        self.close()
        status = self._process.returncode
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        causes = [line for line in lines if "error" in line.lower().partition(":")[0]] or lines
        raise Lost(
            ": ".join([f"its process ended ({ending})", *(masking.mask(line)[:200] for line in causes[-1:])])
        )

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._answers.close()
        self._channel.close()
        if not self._output.closed:
            with self._output:
                self._copy_output()
            self._log.add(b"", last=True)

    def _copy_output(self) -> None:
        while chunk := os.pread(self._output.fileno(), 1 << 20, self._logged):
            self._log.add(chunk)
            self._logged += len(chunk)
