"""Run one case and say what became of it. fuzz/records.py has the fields of the answer."""

from __future__ import annotations

import functools
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import events
from ..reading.errors import Unverifiable, WrongForm
from . import judging, kit, memory, program, promises
from .case import Case
from .subject import Subject

Answer = dict[str, Any]


class _Raised(Exception):
    """By the library. Its error is the cause."""


class Trial:
    def __init__(
        self, kernel: str, subject: Subject, device: str, case: Case, announce: Callable[[str], None]
    ) -> None:
        """`announce` is told of each phase as it begins, so that a crash or a hang can be put down to one."""
        self._kernel, self._subject, self._device, self._case = kernel, subject, device, case
        self._announce = announce
        self._phase, self._began = "inputs", time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._ran: set[tuple[str, str]] = set()

    def outcome(self, need: int) -> Answer:
        try:
            with memory.reserved(need, self._device):
                answer = self._try()
        except (Unverifiable, memory.TooLarge) as reason:
            answer = {"status": "not judged", "reason": str(reason)}
        except WrongForm as fault:
            answer = _fault("wrong shape", str(fault))
        except _Raised as raised:
            answer = self._refusal(raised.__cause__ or raised)
        except Exception as error:
            is_exhausted = memory.is_exhausted(error)
            answer = (
                {"status": "no room"} if is_exhausted else {"status": "error", "reason": _traceback(error)}
            )
        self._wait()  # If a kernel has ruined the context, this raises, and the process ends.
        answer["holds_memory"] = not memory.release(self._device)
        self._enter("idle")
        return answer | {"seconds": self._seconds, "ran": sorted({kernel for kernel, _ in self._ran})}

    def _try(self) -> Answer:
        case, subject = self._case, self._subject
        self._enter("inputs")
        scope = dict(vars(kit))
        exec(program.inputs(case, self._device), scope)
        t = scope["inputs"]()
        self._run = _compiled(subject.imports, program.run(case, subject))
        guards = kit.fenced_holes(t) if case.poison else []
        before, counts = kit.checksums(t, guards), _witnessed()
        answers = self._call(**t)
        self._ran = set(_witnessed() - counts)
        if missing := self._unwitnessed():
            return {"status": "refused", "reason": missing}
        if kit.checksums(t, guards) != before:
            return _fault("stray write", "an input changed, or memory beside an input or a result")
        if fault := judging.wrong_answer(case, subject, t, answers):
            return {"status": "fault", "fault": fault}
        del answers, guards
        for symptom, check in promises.checks(case, subject):
            if eval(check, scope | {"run": self._call, "t": t}):
                return _fault(symptom, check, check=check)
        return {"status": "right"}

    def _call(self, **t: Any) -> dict[str, torch.Tensor]:
        self._enter("call")
        try:
            answers = self._run(**t)
        except Exception as error:
            raise _Raised from error
        self._enter("kernel")
        self._wait()
        self._enter("judging")
        return answers

    def _wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _enter(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[self._phase] = self._seconds.get(self._phase, 0.0) + now - self._began
        self._phase, self._began = phase, now
        self._announce(phase)

    def _unwitnessed(self) -> str | None:
        entries = events.SETTINGS["kernels"][self._kernel]
        for direction in ("forward", "backward") if self._case.backward else ("forward",):
            if entries[direction] and (self._kernel, direction) not in self._ran:
                others = ", ".join(sorted({kernel for kernel, _ in self._ran} - {self._kernel}))
                return f"no {direction} call of it was witnessed" + (f"; {others} ran" if others else "")
        return None

    def _refusal(self, error: BaseException) -> Answer:
        if memory.is_exhausted(error):
            return {"status": "no room"}
        declines_with = self._subject.declines_with
        if declines_with and (type(error).__name__ != declines_with or error.__cause__):
            return _fault("raised", _traceback(error))
        # A bare assertion says what it wants in its source line.
        text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line or ""
        return {"status": "refused", "reason": f"{type(error).__name__}: {' '.join(text.split())[:200]}"}


@functools.lru_cache(maxsize=256)
def _compiled(imports: str, source: str) -> Callable[..., dict[str, torch.Tensor]]:
    """torch.compile keeps its work with the function, so the same source must give the same function."""
    scope = dict(vars(kit))
    exec(f"{imports}\n{source}", scope)
    run: Callable[..., dict[str, torch.Tensor]] = scope["run"]
    return run


def _witnessed() -> Counter[tuple[str, str]]:
    """The calls so far, by kernel and direction."""
    counts: Counter[tuple[str, str]] = Counter()
    for key, (page, place) in list(events.counters.items()):
        point = key[0]  # type: ignore[index]
        counts[point.kernel, point.direction] += page[place]
    return counts


def _fault(symptom: str, detail: str, **more: str) -> Answer:
    return {"status": "fault", "fault": {"symptom": symptom, "detail": detail, **more}}


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).strip()[-3000:]
