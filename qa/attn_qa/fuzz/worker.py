"""One process of the user's Python, which runs cases of one kernel. A case may crash it or hang it."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_qa import masking
from attn_qa.fuzz.fit import need
from attn_qa.fuzz.records import Fault, Outcome
from attn_qa.witness.families import SUBJECTS
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.reading.errors import OUT_OF_MEMORY

_VARIABLES = {
    "OMP_NUM_THREADS": "1",  # The workers are what runs side by side.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # So that no import starts CUDA before the fork.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Deterministic mode asks for it.
}
_OF_THE_LIBRARY = ("call", "kernel")
_KEPT_BYTES = 1 << 16
_LARGE_SCORES, _LARGE_ROWS = 2**26, 2**13


@dataclass(frozen=True)
class Target:
    """A Python whose variables start the witness."""

    python: Path
    variables: Mapping[str, str]
    package: str  # The witness's name there.
    device: str


@dataclass(frozen=True)
class Patience:
    """Seconds. Other processes may have the GPU meanwhile."""

    start: float = 180
    kernel: float = 10
    call: float = 10  # Beyond the library's `slowest_call`.
    first_call: float = 15  # More again, while a process loads the library's kernels.
    own_work: float = 60
    large: float = 40  # For each phase of a large case, which may simply be slow.


class Unusable(Exception):
    def __init__(self, reason: str, *, is_absent: bool = False) -> None:
        super().__init__(reason)
        self.is_absent = is_absent


class OutOfTime(Exception):
    """The search is over."""


class _Lost(Exception):
    """The child ended, with this status, or with None did not answer in time."""

    def __init__(self, status: int | None) -> None:
        self.status = status


class Worker:
    def __init__(self, target: Target, kernel: str, patience: Patience) -> None:
        self._target, self._kernel, self._patience = target, kernel, patience
        self.stack: dict[str, Any] = {}
        self.history: list[Case] = []  # What the present child has run.
        self._child: int | None = None
        self._phase, self._unread, self._is_stopped = "idle", b"", False
        self._is_large = False  # The present case.
        self._said_before = 0  # Bytes of output.
        self._folder = tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True)
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(0.2)
        with theirs:
            self._process = subprocess.Popen(
                [
                    target.python,
                    "-c",
                    f"from {target.package}.fuzzing.server import serve; serve()",
                    str(theirs.fileno()),
                ],
                env={**target.variables, **_VARIABLES},
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def run(self, case: Case, until: float) -> Outcome:
        """Past `until` it gives up, once a call that is under way has had the time to show as a hang."""
        if time.monotonic() > until or self._is_stopped:
            raise OutOfTime
        began = time.monotonic()
        if self._child is None and not self._start():
            return Outcome(status="no room", seconds={"starting": time.monotonic() - began})
        starting, began = time.monotonic() - began, time.monotonic()
        self.history.append(case)
        self._said_before = os.fstat(self._output.fileno()).st_size
        self._is_large = case.scores > _LARGE_SCORES or case.batch * case.heads > _LARGE_ROWS
        try:
            outcome = Outcome.model_validate(self._ask({"case": case.fields(), "need": need(case)}, until))
        except _Lost as lost:
            outcome = self._explain(lost)
            outcome.seconds = {self._phase: time.monotonic() - began}
        outcome.seconds["starting"] = starting
        if outcome.holds_memory:
            self.renew()
        return outcome

    def renew(self) -> None:
        """The next case runs in a process that has run no other."""
        if self.history:
            self._end_child()

    def stop(self) -> None:
        """From another thread."""
        self._is_stopped = True

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._channel.close()
        self._output.close()
        self._folder.cleanup()

    def _start(self) -> bool:
        """False if the GPU has no room for another process just now."""
        self._phase = "start"
        try:
            answer = self._ask({"start": {"kernel": self._kernel, "device": self._target.device}})
        except _Lost as lost:
            if OUT_OF_MEMORY.search(self._said()) and self._process.poll() is None:
                time.sleep(1)
                return False
            raise Unusable(f"its process {_ending(lost.status)}: {_last_words(self._said())}") from None
        if "unusable" in answer:
            raise Unusable(answer["unusable"], is_absent=answer.get("is_absent", False))
        self.stack = answer
        return True

    def _limit(self) -> float:
        patience = self._patience
        if self._phase == "start":
            return patience.start
        if self._phase == "call":
            limit = patience.call + SUBJECTS[self._kernel].slowest_call
            limit += patience.first_call * (len(self.history) == 1)
        else:
            limit = patience.kernel if self._phase == "kernel" else patience.own_work
        return patience.large if self._is_large else limit

    def _would_be_a_hang(self) -> bool:
        return self._phase == "kernel" or (self._phase == "call" and not self._is_large)

    def _ask(self, request: dict[str, Any], until: float = math.inf) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(json.dumps(request).encode() + b"\n")
        while True:
            now = time.monotonic()
            end = now + self._limit()
            least = now + self._patience.kernel * self._would_be_a_hang()
            if (message := self._receive(min(end, max(until, least)))) is None:
                is_late = time.monotonic() >= end
                self._end_child()
                raise _Lost(None) if is_late else OutOfTime
            if "answer" in message:
                return dict(message["answer"])
            if "ended" in message:
                self._child, self.history = None, []
                raise _Lost(message["ended"])
            self._child = message.get("pid", self._child)
            self._phase = message.get("phase", self._phase)

    def _receive(self, end: float) -> dict[str, Any] | None:
        while b"\n" not in self._unread:
            if self._is_stopped:
                raise OutOfTime
            try:
                if not (chunk := self._channel.recv(1 << 16)):
                    return {"ended": self._process.wait()}
            except TimeoutError:
                if time.monotonic() > end:
                    return None
                continue
            except ConnectionError:
                return {"ended": self._process.wait()}
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def _end_child(self) -> None:
        if self._child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, signal.SIGKILL)
            end = time.monotonic() + self._patience.start
            while (message := self._receive(end)) and "ended" not in message:
                pass
        self._child, self.history = None, []

    def _explain(self, lost: _Lost) -> Outcome:
        said = self._said()
        if lost.status is None:
            if self._would_be_a_hang():
                where = "its kernel did not end" if self._phase == "kernel" else "the call did not return"
                return Outcome(status="fault", fault=Fault(symptom="hang", detail=where))
            return Outcome(status="not judged", reason=f"too slow, in the phase {self._phase}")
        if lost.status == -signal.SIGKILL or OUT_OF_MEMORY.search(said):
            return Outcome(status="no room")
        detail = f"the process {_ending(lost.status)}: {_last_words(said)}".removesuffix(": ")
        if self._phase in _OF_THE_LIBRARY:
            return Outcome(status="fault", fault=Fault(symptom="crash", detail=detail))
        return Outcome(status="error", reason=f"{said[-2000:]}\nin the phase {self._phase}, {detail}".strip())

    def _said(self) -> str:
        """Since the present case began."""
        start = max(self._said_before, os.fstat(self._output.fileno()).st_size - _KEPT_BYTES)
        return masking.mask(os.pread(self._output.fileno(), _KEPT_BYTES, start).decode(errors="replace"))


def _ending(status: int | None) -> str:
    if status is None:
        return "did not answer"
    return f"ended with {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def _last_words(output: str) -> str:
    """Its first error, since the later ones follow from that."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w. ]*error\b", line, re.IGNORECASE)]
    return "".join(errors[:1] or lines[-1:])[:300]
