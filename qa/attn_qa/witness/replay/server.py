"""Answer compare/worker.py: one line of JSON for each request, over a socket that it passed down."""

from __future__ import annotations

import ctypes
import importlib
import json
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..families import FAMILIES
from ..reading.errors import Unverifiable
from . import accuracy, meters
from .inputs import Inputs
from .kernel import Kernel, NotServed

_PR_SET_PDEATHSIG = 1
_BY_GENERATION = {family.generation: family for family in FAMILIES.values()}


def load(generation: str, hub: Sequence[str] | None) -> Any:
    if hub:
        return importlib.import_module("kernels").get_kernel(hub[0], revision=hub[1])
    return _BY_GENERATION[generation].load()


class Replayer:
    """Each public method is a request. It holds one call at a time."""

    def start(self, device: str) -> Any:
        if device == "cuda" and not torch.cuda.is_available():
            return {"broken": f"its torch {torch.__version__} sees no CUDA GPU"}
        self._device = torch.zeros(1, device=device).device
        # A model wakes autograd's thread once for all its layers, where each timed call would wake it again.
        torch.autograd.set_multithreading_enabled(False)
        x = torch.ones(1, device=device, requires_grad=True)
        torch.autograd.grad(x * x, x, x.detach())  # Autograd's own first use is no kernel's cost.
        return {}

    def load(self, generation: str, hub: Sequence[str] | None) -> Any:
        self._family, began = _BY_GENERATION[generation], time.perf_counter()
        try:
            self._library = load(generation, hub)
        except Exception as error:
            return {"broken": f"{generation} does not import: {_reason(error)}"}
        return {"seconds": time.perf_counter() - began}

    def prepare(self, call: dict[str, Any], training: bool) -> Any:
        """The fields of compare/records.py's Outcome but its rounds, and an `estimate` of those."""
        self.release()
        try:
            return self._prepare(Inputs(call, training, self._device))
        except NotServed as reason:
            outcome: dict[str, Any] = {"not_served": str(reason)}
        except accuracy.WrongAnswer as reason:
            outcome = {"not_served": f"wrong answer: {reason}", "fault": True}
        except Exception as error:
            outcome = {"not_served": _reason(error)}
        self.release()
        return outcome

    def time(self, calls: int) -> Any:
        return {"seconds": meters.burst(self._run, calls, self._device)}

    def release(self) -> Any:
        self._run: Callable[[], Sequence[Tensor]] = tuple
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # The other environments share this GPU.
        return {}

    def _prepare(self, inputs: Inputs) -> dict[str, Any]:
        assert self._family.make is not None
        device, kernel = self._device, self._family.make(self._library, inputs)
        run = _with_backward(kernel, inputs) if inputs.training else lambda: (kernel.forward(),)
        outcome: dict[str, Any] = {"kernel": kernel.name, "first_seconds": meters.once(run, device)}
        try:
            if inputs.call.dropout:
                raise Unverifiable("dropout")
            outcome["errors"] = accuracy.errors(inputs, run())
        except Unverifiable as reason:
            outcome["unchecked"] = str(reason)
        outcome["peak_bytes"] = meters.peak_bytes(run, device)
        self._run = run
        if device.type == "cuda":
            torch.cuda.empty_cache()  # Of what the check took.
        return outcome | {"estimate": meters.burst(run, 2, device)}


def _with_backward(kernel: Kernel, inputs: Inputs) -> Callable[[], Sequence[Tensor]]:
    qkv = inputs.q, inputs.k, inputs.v

    def run() -> Sequence[Tensor]:
        out = kernel.forward()
        # PyTorch's kernel is given views that were made once, and their part of the graph must last.
        return out, *torch.autograd.grad(out, qkv, inputs.dout, retain_graph=True)

    def run_under_switch() -> Sequence[Tensor]:
        torch._C._set_deterministic_algorithms(True)
        try:
            return run()
        finally:
            torch._C._set_deterministic_algorithms(False)

    return run_under_switch if inputs.call.deterministic and not kernel.takes_deterministic else run


def _reason(error: Exception) -> str:
    """A bare assertion says what it wants in its source line."""
    traceback.print_exception(error)
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line or ""
    first_line = text.partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def serve() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # A hung kernel would never see the end.
    replayer = Replayer()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        for line in channel.makefile("rb"):
            name, arguments = json.loads(line)
            answer = getattr(replayer, name)(**arguments)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Raises if a kernel has ruined the context, which ends the process.
            channel.sendall(json.dumps(answer).encode() + b"\n")
