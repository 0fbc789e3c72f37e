"""Check and time every contender in every trial. This runs in a process that a kernel may bring down."""

from __future__ import annotations

import contextlib
import statistics

import torch

import attn
from attn.backends.base import describe_error
from attn.bench import checking, contenders, profiles, ratios, timing, tune, warming
from attn.bench.contenders import Contender, Declined, Inputs
from attn.bench.records import AUTOMATIC, FORCED, Case, Machine, Outcome, Settings, Trial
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
    if gpu and not progress.crashes:
        run.warm_up()
    for trial in settings.trials:
        if trial.name not in progress.cases and Step(trial.name) not in progress.crashes:
            send(Step(trial.name))
            progress.cases[trial.name] = run.case(trial)
            send(progress.cases[trial.name])
    # Last, because every launch is slower once the GPU's profiler has been attached.
    for trial in sorted(settings.trials, key=lambda trial: not trial.on_host):
        case, step = progress.cases.get(trial.name), Step(f"profile of {trial.name}")
        if case and ratios.rivals(case) and not case.profile and step not in progress.crashes:
            send(step)
            case.profile = run.profile(trial, case)
            send(case)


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
        case.small, case.workload = trial.small, rankings.Workload.of(inputs.call)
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
            step = Step(case.name, name)
            outcome = case.outcomes[name] = Outcome(failed=self._progress.crashes.get(step))
            if outcome.failed:
                continue
            self._send(step)
            try:
                contender = inputs.contender(name)
                with contender.context():
                    checking.check(contender.run(), wanted)
                outcome.peak_bytes = timing.peak_bytes(contender, self._device)
                ready[name] = contender
            except Declined as reason:
                outcome.declined = str(reason)
            except Exception as error:
                outcome.failed = describe_error(error)
            timing.synchronize(self._device)  # raises if it has ruined the context, which ends the process
        return ready

    def _time(self, ready: dict[str, Contender], trial: Trial, case: Case) -> None:
        self._send(Step(case.name))
        for name, rounds in timing.interleave(ready, self._settings.rounds, self._device, trial).items():
            low, median, high = statistics.quantiles(rounds, method="inclusive")
            outcome = case.outcomes[name]
            outcome.microseconds, outcome.spread = median, (high - low) / median
            outcome.rounds = [round(each, 2) for each in rounds]

    def profile(self, trial: Trial, case: Case) -> list[str]:
        inputs = Inputs(trial, self._device)
        on_host = trial.on_host or self._device.type != "cuda"
        lines = []
        for name in (AUTOMATIC, *ratios.rivals(case)):
            contender = inputs.contender(name)
            profile = profiles.of_host(contender) if on_host else profiles.of_gpu(contender, self._device)
            lines += [f"{name}:", *profile]
        return lines
