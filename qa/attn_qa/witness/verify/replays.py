"""Check the calls inside a CUDA graph. Each gets a scan as a node of the graph, which only reads."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..reading.errors import is_out_of_memory
from .checker import CAPTURING, Call, hear_of
from .isolation import is_capturing, isolated, obstacle
from .sample import Depth
from .scan.plan import Incident
from .scan.scanner import Scanner
from .scan.snapshot import Snapshot
from .schedule import Configuration, Work
from .session import Session
from .verdict import Occasion, Verdict

JudgeReplay = Callable[[Configuration, Occasion, Any, Work], Verdict]


@dataclass
class _Site:
    """One call of a graph."""

    configuration: Configuration
    occasion: Occasion
    verdict: Verdict  # under which each of its replays is counted
    slot: int
    snapshot: Snapshot
    judge: JudgeReplay
    heard: dict[int, Verdict]  # What its scan said of the last replay in which it found something.


def join_graph(session: Session, call: Call, result: Any, judge: JudgeReplay) -> Verdict:
    """Nothing can be read under capture, so it takes the plan that a warm-up call has left."""
    configuration, occasion, plan = call.configuration, call.occasion, call.configuration.plan
    tensors = (
        plan.tensors(call.values, result) if plan and plan.answers and not obstacle(call.values) else None
    )
    if plan is None or not tensors or not tensors[0].is_cuda:
        return CAPTURING
    scanner, verdict = session.scanners.get(tensors[0].get_device()), configuration.verdict
    if scanner is None:
        return CAPTURING
    with isolated():
        snapshot = Snapshot((call.args, call.kwargs, result), tensors[0].device)
    occasion.remember_place()
    heard: dict[int, Verdict] = {}

    def listen(incident: Incident) -> None:
        heard.clear()
        heard[incident.run] = hear_of(configuration, plan, occasion, verdict, incident, replay=incident.run)

    slot = scanner.capture(plan, tensors, listen, snapshot.spans)
    if slot is None:
        return CAPTURING
    occasion.checks, graph = "finite", occasion.graph
    occasion.graph = None  # The scanner keeps the occasion, and must not keep the graph.
    graph.checker = graph.checker or GraphChecker(session, scanner, tensors[0].device)
    graph.checker.add(_Site(configuration, occasion, verdict, slot, snapshot, judge, heard))
    return verdict


class GraphChecker:
    """In a replay that is due, one of the graph's calls is checked. They take turns, in a random order."""

    def __init__(self, session: Session, scanner: Scanner, device: Any) -> None:
        self._session, self._scanner, self._device = session, scanner, device
        self._sites: list[_Site] = []
        self._waiting: list[_Site] = []
        self._replays, self._next_check = 0, 2

    def add(self, site: _Site) -> None:
        self._sites.append(site)
        weakref.finalize(self, self._scanner.release, site.slot).atexit = False

    def before_replay(self) -> Callable[[bool], None]:
        """Returns what must follow it. That is told whether the graph was launched."""
        self._replays += 1
        self._scanner.read_mail()
        if (work := self._due()) is None or (site := self._next_site()) is None:
            return self._count_scans
        with isolated():
            try:
                staging = site.snapshot.new_staging()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return self._count_scans
        self._scanner.arm(site.slot, staging.data_ptr())

        def check(was_launched: bool) -> None:
            self._scanner.arm(site.slot, 0)
            self._count_scans(was_launched)
            if not was_launched:
                return
            with isolated():
                with self._session.timed(work, after=self._device):
                    call = site.snapshot.restore(self._scanner, staging)
                if call is not None:
                    self._judge(site, call, work._replace(memory=work.memory - len(staging)))

        return check

    def _judge(self, site: _Site, call: Any, work: Work) -> None:
        site.occasion.checks = ""
        verdict = site.judge(site.configuration, site.occasion, call, work)
        old = site.heard.get(self._replays, site.verdict)
        if verdict.status != "unverified" and old.status != "wrong":
            checks = site.occasion.checks.removeprefix("finite")
            site.occasion.revise(site.configuration.kind, old, verdict, checks, self._replays)

    def _count_scans(self, was_launched: bool) -> None:
        self._scanner.expected += len(self._sites) * was_launched

    def _due(self) -> Work | None:
        budget = self._session.budget
        is_admitted = budget.admits_a_call()
        if obstacle(()) or is_capturing():
            return None
        if self._replays == 1:
            return Work(Depth.FIRST, is_free=True)
        if self._session.current_test():
            return Work(Depth.LATER, is_free=True)
        if self._replays >= self._next_check and budget.may_overdraw(self._replays):
            self._next_check = self._session.about_twice(self._replays)
            return Work(Depth.LATER)
        return Work(Depth.LATER) if is_admitted else None

    def _next_site(self) -> _Site | None:
        if not self._waiting:
            self._waiting = [site for site in self._sites if site.snapshot.is_possible()]
            random.Random(self._session.new_seed()).shuffle(self._waiting)
        site = self._waiting.pop() if self._waiting else None
        return site if site and site.snapshot.is_possible() else None
