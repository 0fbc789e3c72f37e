"""Answer fuzz/worker.py, in lines of JSON over a socket that it passed down.

This process imports torch and never touches the GPU. Cases run in a child, so a fresh one is quickly had.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import resource
import signal
import socket
import sys
import traceback
import warnings
from importlib import metadata
from typing import Any, NoReturn

import torch
import torch._dynamo  # Custom operators and autograd import it at their first use, which takes seconds.

from .. import events
from ..families import FAMILIES, SUBJECTS
from .case import Case
from .trial import Trial

_PR_SET_PDEATHSIG = 1
_MOST_COMPILATIONS = 4096


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile("rb", buffering=0)  # Parent and child read it in turn.

    def send(self, **message: Any) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        return json.loads(line) if (line := self._lines.readline()) else None


def serve() -> None:
    _end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are what it looks for.
    gc.freeze()  # The children's collections then pass over torch.
    channel = _Channel(int(sys.argv[1]))
    while request := channel.receive():
        if "start" in request:  # Any other was meant for a child that has ended.
            if not (child := os.fork()):
                _be_a_child(channel, **request["start"])
            channel.send(ended=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _be_a_child(channel: _Channel, kernel: str, device: str) -> NoReturn:
    try:
        _end_with_parent()
        channel.send(pid=os.getpid())
        _answer(channel, kernel, device)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


def _answer(channel: _Channel, kernel: str, device: str) -> None:
    subject = SUBJECTS[kernel]
    warnings.simplefilter("ignore")
    if device == "cuda" and not torch.cuda.is_available():
        channel.send(answer={"unusable": f"its torch {torch.__version__} sees no CUDA GPU"})
        return
    try:
        exec(subject.imports, {})
    except Exception as error:
        is_absent = (
            isinstance(error, ImportError) and (error.name or "?").partition(".")[0] in subject.imports
        )
        channel.send(answer={"unusable": f"{type(error).__name__}: {error}", "is_absent": is_absent})
        return
    config: Any = torch._dynamo.config
    config.cache_size_limit = config.accumulated_cache_size_limit = _MOST_COMPILATIONS
    torch.zeros(1, device=device)
    channel.send(answer=_stack(kernel, device))
    while request := channel.receive():
        trial = Trial(
            kernel, subject, device, Case.of(request["case"]), lambda phase: channel.send(phase=phase)
        )
        channel.send(answer=trial.outcome(request["need"]))


def _stack(kernel: str, device: str) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__)}
    if device == "cuda":
        versions["cudnn"] = ".".join(map(str, vars(torch._C)["_cudnn"].getRuntimeVersion()))
    names = {
        name
        for family in FAMILIES.values()
        if family.generation
        for name in family.libraries[0].distributions
    }
    names.update(events.SETTINGS["kernels"][kernel]["distributions"])
    for name in sorted(names - {"torch"}):
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return {"versions": versions, "device": torch.cuda.get_device_name() if device == "cuda" else "CPU"}
