"""Take the calls of one entry point from their arguments to a verdict."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor

from .. import interruptions
from ..reading.arguments import Arguments
from ..reading.errors import Misuse, Unverifiable, WrongForm
from ..reading.layout import shapes_only
from ..reading.problem import Problem, read_answers
from . import reproducer
from .examination import Examination, Findings
from .isolation import isolated
from .judge import NOT_FINITE, TOO_LARGE
from .rerun import run_again
from .scan.plan import Incident, Plan
from .schedule import Configuration, Schedule, Work
from .session import Session
from .suspicions import Experience
from .verdict import IN_PART, VERIFIED, Occasion, Verdict

CAPTURING = Verdict("unverified", "graph capture")
_MOST_EXPLAINED = 3  # faults that are run again, and saved, for each entry point in each process
_CALLS_WAITED_FOR = 64
_GONE = (
    "the job had gone on by then; with --save-faults it waits, so that the call can be run again and saved"
)


@dataclass(slots=True)
class Call:
    configuration: Configuration
    args: tuple[Any, ...]  # With `kwargs`, all that it depends on.
    kwargs: dict[str, Any]
    values: tuple[Any, ...]  # Of both.
    occasion: Occasion
    again: Callable[[], Any] | None = None  # Runs the kernel once more, and gives its result.
    buffers: tuple[Any, ...] = ()  # What that may write into, besides the answers.


@dataclass(frozen=True)
class Reading:
    arguments: Arguments
    problem: Problem
    written_inputs: Callable[[], list[str]] = list


@dataclass(slots=True)
class ScanListener:
    """Calls share it. An object for each would live long enough to set off Python's full collections."""

    configuration: Configuration
    plan: Plan
    occasion: Occasion
    verdict: Verdict

    def __call__(self, incident: Incident) -> None:
        hear_of(self.configuration, self.plan, self.occasion.numbered(incident.run), self.verdict, incident)


class Checker:
    """What follows a kernel's return. A subclass says how its calls are read."""

    def __init__(self, entry: str, direction: str, session: Session, *, can_save: bool) -> None:
        self._entry, self._session, self._can_save = entry, session, can_save
        self._is_forward = direction == "forward"
        self._schedule = Schedule(session, is_backward=not self._is_forward)
        self._explained = 0

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        raise NotImplementedError

    def _read(self, arguments: Arguments) -> Problem:
        raise NotImplementedError

    def _answers_in(self, problem: Problem, result: Any) -> dict[str, Tensor]:
        """Of what a call's `again` gave."""
        return read_answers(problem, result)

    def _examine(self, call: Call, reading: Reading, result: Any, work: Work) -> Verdict:
        """It waits for the GPU."""
        configuration, problem = call.configuration, reading.problem
        with isolated(), self._session.timed(work, after=problem.q.device):
            try:
                verdict = self._verdict(call, reading, result, work, configuration.series.experience)
            except Unverifiable as reason:
                call.occasion.checks = "finite" * (str(reason) in (NOT_FINITE, TOO_LARGE))
                return configuration.postpone(Verdict("unverified", str(reason)))
        if problem.unread:
            configuration.checked(Verdict("unverified", problem.unread))
        elif work.depth is not None:
            configuration.checked()
        if configuration.checks:
            self._schedule.judged_kinds.add(configuration.kind)
        if verdict is not None:
            return verdict
        if problem.unread or work.depth is None:
            return configuration.verdict
        return IN_PART if problem.dropout else VERIFIED

    def _verdict(
        self, call: Call, reading: Reading, result: Any, work: Work, experience: Experience | None
    ) -> Verdict | None:
        """None unless the call was wrong."""
        problem, session = reading.problem, self._session
        if changed := reading.written_inputs():
            return wrong(f"the kernel wrote into its input: {', '.join(changed)}", reading.arguments)
        try:
            answers = read_answers(problem, result)
        except WrongForm as fault:
            return wrong(str(fault), reading.arguments)
        if call.configuration.plan is None:
            call.configuration.plan = Plan(problem, answers, reading.arguments.names(), call.values, result)
        if problem.out is None:
            session.note_forward(problem.q.data_ptr(), answers["out"])
        follows = problem.out is not None and session.follows_forward(
            problem.q.data_ptr(), problem.out.data_ptr()
        )
        examination = Examination(problem, session.new_seed(), work.depth, experience, follows, work.memory)
        with session.starting_scanner(problem.q.device):  # It cannot be started under capture.
            findings = examination.of(answers)
        call.occasion.checks = " ".join(findings.checks)
        if not findings.faults:
            return None
        lines = [*findings.faults, f"arguments: {reading.arguments}"]
        if self._explained < _MOST_EXPLAINED:
            self._explained += 1
            lines.insert(-1, self._run_again(call, examination, answers, findings))
            lines += self._save(call, problem, result, answers, findings, lines)
        return Verdict("wrong", "\n".join(filter(None, lines)))

    def _run_again(
        self, call: Call, examination: Examination, answers: dict[str, Tensor], found: Findings
    ) -> str:
        if (again := call.again) is None:
            return ""
        return run_again(
            answers,
            found.judgement.rows,
            [x for x in call.buffers if isinstance(x, Tensor)],
            compute=lambda: self._answers_in(examination.problem, again()),
            is_wrong=lambda new: bool(examination.of(new).faults),
        )

    def _save(
        self,
        call: Call,
        problem: Problem,
        result: Any,
        answers: dict[str, Tensor],
        found: Findings,
        notes: list[str],
    ) -> list[str]:
        if self._session.save_to is None:
            return []
        if not self._can_save:
            return ["no reproducer was saved: its arguments are more than tensors and numbers"]
        views = {"k": problem.k, "v": problem.v, **answers}
        if not (rows := [row for row in found.judgement.rows if row.name in views]):
            return ["no reproducer was saved: no single row of its answers is known to be wrong"]
        try:
            path = reproducer.save(
                self._session.save_to, self._entry, call.args, call.kwargs, result, views, rows, notes
            )
        except Exception as error:  # a full disk must not turn a wrong answer into an unverified one
            interruptions.pass_on(error)
            return [f"no reproducer was saved: {error!r}"]
        return [f"to repeat it: python {path}"]

    def _scan(self, call: Call, result: Any) -> tuple[str, Verdict]:
        """All that most calls get."""
        began = perf_counter()
        configuration, session = call.configuration, self._session
        plan = configuration.plan
        if plan is None or (tensors := plan.tensors(call.values, result)) is None:
            planned = self._plan(call, result)
            if isinstance(planned, Verdict):
                return configuration.kind, planned
            plan, tensors = planned
        if self._is_forward and plan.query_and_output:
            q, after_q, out, after_out = plan.query_and_output
            session.note_forward(tensors[q].data_ptr() + after_q, tensors[out], after_out)
        verdict, series, occasion = configuration.verdict, configuration.series, call.occasion
        if not plan.answers:
            return configuration.kind, verdict
        device = tensors[0].get_device()
        scanner = session.scanners.get(device) or (session.scanner(device) if device >= 0 else None)
        if scanner and session.save_to is None and series.calls > series.waits_until:
            occasion.remember_place()
            listener = configuration.listener
            if not (
                listener
                and listener.plan is plan
                and listener.verdict is verdict
                and occasion.is_like(listener.occasion)
            ):
                listener = configuration.listener = ScanListener(configuration, plan, occasion, verdict)
            scanner.scan(plan, tensors, listener, occasion.number)
            occasion.checks = "finite"
        else:
            verdict = self._scan_and_wait(call, tensors[: plan.answers], result) or verdict
        session.spend_on_scans(perf_counter() - began)
        return configuration.kind, verdict

    def _plan(self, call: Call, result: Any) -> tuple[Plan, list[Tensor]] | Verdict:
        with isolated(), shapes_only():
            arguments = self._bind(call.args, call.kwargs)
            try:
                problem = self._read(arguments)
                plan = Plan(problem, read_answers(problem, result), arguments.names(), call.values, result)
            except Unverifiable as reason:
                return call.configuration.settle(Verdict("unverified", str(reason)))
            except Misuse as fault:
                return misused(fault, arguments)
            except WrongForm as fault:
                return wrong(str(fault), arguments)
        call.configuration.plan = plan
        return plan, plan.tensors(call.values, result) or []

    def _scan_and_wait(self, call: Call, answers: list[Tensor], result: Any) -> Verdict | None:
        """The call is still at hand, so whatever is found can be judged as any wrong answer is."""
        with isolated():
            call.occasion.checks = "finite"
            if all(math.isfinite(x.amin()) and math.isfinite(x.amax()) for x in map(Tensor.detach, answers)):
                return None
            arguments = self._bind(call.args, call.kwargs)
            try:
                return self._verdict(
                    call, Reading(arguments, self._read(arguments)), result, Work(None), None
                )
            except Unverifiable as reason:
                return Verdict("unverified", str(reason))
            except Misuse as fault:
                return misused(fault, arguments)


def hear_of(
    configuration: Configuration,
    plan: Plan,
    occasion: Occasion,
    old: Verdict,
    incident: Incident,
    replay: int = 0,
) -> Verdict:
    """A scan has found NaN or infinity, some time after its call. This may run in any thread."""
    verdict, series = plan.verdict(incident), configuration.series
    if verdict.status == "unverified" and verdict.detail != NOT_FINITE:  # Only the call itself could tell.
        series.waits_until = series.calls + _CALLS_WAITED_FOR
    if verdict.status == "wrong" and not replay:
        verdict = verdict._replace(detail=f"{verdict.detail}\n{_GONE}")
    series.next_check = 0  # If it happens again, there will be a call to look at.
    occasion.revise(configuration.kind, old, verdict, replay=replay)
    return verdict


def wrong(fault: str, arguments: Arguments) -> Verdict:
    return Verdict("wrong", f"{fault}\narguments: {arguments}")


def misused(fault: Misuse, arguments: Arguments) -> Verdict:
    return wrong(f"{fault.heading}: {fault}", arguments)
