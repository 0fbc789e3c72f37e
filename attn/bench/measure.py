"""Check and time every contender in every trial. This runs in a process that a kernel may bring down."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

import attn
from attn.backends.base import describe_error
from attn.bench import checking, contenders, timing, tune, warming
from attn.bench.contenders import Contender, Inputs
from attn.bench.direct import Declined
from attn.bench.loops import LOOPS
from attn.bench.records import FORCED, Case, Machine, Outcome, Settings, Trial
from attn.bench.supervisor import CannotRun, Progress, Send, Step
from attn.selection import dispatch, rankings
from attn.spec.call import gpu_of

_PLANNED_WHILE_WAITING = (FORCED + "cudnn", "cudnn")


def measure(settings: Settings, progress: Progress, send: Send) -> None:
    """Send the machine, each step before it is taken, and each case when it is whole."""
    warming.hide_deprecations()
    # A model wakes autograd's thread once for all its layers, where each timed call would wake it again.
    torch.autograd.set_multithreading_enabled(False)
    device = torch.empty(0, device=_available(settings.device)).device
    gpu = gpu_of(device)
    machine = Machine(gpu.name if gpu else "CPU", gpu.sm if gpu else None, rankings.installed_versions())
    send(machine)
    run = _Run(settings, progress, send, device, machine)
    if gpu and settings.trials and not progress.crashes:
        run.warm_up()
    for trial in settings.trials:
        if trial.name not in progress.cases and Step(trial.name) not in progress.crashes:
            send(Step(trial.name))
            progress.cases[trial.name] = run.case(trial)
            send(progress.cases[trial.name])
    for name in settings.loops:
        if name not in progress.cases and Step(name) not in progress.crashes:
            send(Step(name))
            progress.cases[name] = run.loop(name)
            send(progress.cases[name])


def _available(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise CannotRun("PyTorch sees no CUDA GPU; `attn doctor` says why")
    return device


class _Run:
    def __init__(
        self, settings: Settings, progress: Progress, send: Send, device: torch.device, machine: Machine
    ) -> None:
        self._settings, self._progress, self._send = settings, progress, send
        self._device, self._machine = device, machine

    def warm_up(self) -> None:
        self._send(Step("compiling kernels"))
        with warming.filling_fa4_cache(self._settings, self._device):
            attn.status()  # imports every library
            for trial in self._settings.trials:
                inputs = Inputs(trial, self._device)
                for name in _PLANNED_WHILE_WAITING[: 1 + self._settings.compares]:
                    with contextlib.suppress(Exception):  # it fails again in its trial, and is reported there
                        contender = inputs.contender(name)
                        with contender.context():
                            contender.run()
            self._send(Step("waiting for any kernels that other processes compile"))

    def case(self, trial: Trial) -> Case:
        inputs = Inputs(trial, self._device)
        case = Case(trial.shape.name, trial.training, trial.on_host, trial.shape.flops(trial.training))
        case.small, case.weight, case.calls = trial.small, trial.weight, trial.calls
        case.workload = rankings.Workload.of(inputs.call) if trial.shape.is_rankable else None
        wanted = checking.expected(inputs)
        ready = self._admit(contenders.names(forced=True, others=False), case, inputs, wanted)
        if self._settings.tunes:
            self._time(ready, trial, case)
            tune.save(rankings.user_file(), self._machine, case, self._settings.rounds)
            dispatch.forget()
            if not trial.on_host:  # there, each backend is compared with its direct call
                ready = {}
        if self._settings.compares:  # timed afresh, so that a choice is not judged on the sample that made it
            ready |= self._admit(contenders.names(forced=False, others=True), case, inputs, wanted)
            self._time(ready, trial, case)
            explanation = attn.explain(*inputs.qkv, **inputs.options)
            # The tuning file's path says nothing to a reader of the results.
            case.decided_by = explanation.decided_by.removesuffix(f", in {rankings.user_file()}")
            case.chosen = explanation.backend
        return case

    def _admit(
        self, names: list[str], case: Case, inputs: Inputs, wanted: list[torch.Tensor]
    ) -> dict[str, Contender]:
        """Those that serve the shape and give the right result."""
        ready = {}
        for name in names:
            if not self._has_crashed(case, name):
                with self._attempt(case, name) as outcome:
                    contender = inputs.contender(name)
                    checked = inputs.without_dropout().contender(name) if inputs.shape.dropout else contender
                    with contender.context():
                        checking.check(checked.run(), wanted)
                        if checked is not contender:
                            contender.run()
                    outcome.peak_bytes = timing.peak_bytes(contender, self._device)
                    ready[name] = contender
        return ready

    def loop(self, name: str) -> Case:
        rounds = self._settings.rounds
        loop = LOOPS[name](self._device, self._settings.seed, rounds)
        case, wanted = Case(name, loop.training, on_host=False, flops=0, loop=True), loop.expected()
        ready: dict[str, Callable[[int], object]] = {}
        for contender, make in loop.contenders().items():
            if not self._has_crashed(case, contender):
                with self._attempt(case, contender) as outcome:
                    run = make()
                    checking.check(loop.comparable(run(0)), wanted)
                    again = Contender(partial(run, 0), contextlib.nullcontext)
                    outcome.peak_bytes = timing.peak_bytes(again, self._device)
                    ready[contender] = run
        self._send(Step(name))
        for contender, times in timing.take_turns(ready, rounds, self._device).items():
            _record(case.outcomes[contender], [each / loop.steps for each in times], loop.by_mean)
        case.cache_bytes = loop.cache_bytes
        return case

    def _has_crashed(self, case: Case, name: str) -> bool:
        case.outcomes[name] = Outcome(failed=self._progress.crashes.get(Step(case.name, name)))
        return case.outcomes[name].failed is not None

    @contextlib.contextmanager
    def _attempt(self, case: Case, name: str) -> Iterator[Outcome]:
        self._send(Step(case.name, name))
        outcome = case.outcomes[name]
        try:
            yield outcome
        except Declined as reason:
            outcome.declined = str(reason)
        except Exception as error:
            outcome.failed = describe_error(error)
        timing.synchronize(self._device)  # raises if it has ruined the context, which ends the process

    def _time(self, ready: dict[str, Contender], trial: Trial, case: Case) -> None:
        self._send(Step(case.name))
        for name, rounds in timing.interleave(ready, self._settings.rounds, self._device, trial).items():
            _record(case.outcomes[name], rounds)


def _record(outcome: Outcome, rounds: list[float], by_mean: bool = False) -> None:
    low, median, high = statistics.quantiles(rounds, method="inclusive")
    outcome.microseconds = statistics.mean(rounds) if by_mean else median
    outcome.spread, outcome.rounds = (high - low) / median, [round(each, 2) for each in rounds]
