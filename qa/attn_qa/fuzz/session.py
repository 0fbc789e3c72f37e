"""Run the searches of several kernels side by side, and gather their report."""

import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import re
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa import files
from attn_qa.fuzz import known, script
from attn_qa.fuzz.findings import Cause
from attn_qa.fuzz.records import Report, Search
from attn_qa.fuzz.search import Plan, Searcher, rerun
from attn_qa.fuzz.traits import traits
from attn_qa.fuzz.worker import OutOfTime, Patience, Target, Unusable, Worker
from attn_qa.process import PROGRESS_SECONDS, say
from attn_qa.witness.families import SUBJECTS

Job = tuple[Searcher, Callable[[Searcher, Worker], None]]
_MOST_DEFAULT_WORKERS = 8  # Each holds a CUDA context, and they take turns on the GPU.


def default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)


@dataclass(frozen=True)
class Request:
    kernels: Sequence[str]
    target: Target
    plan: Plan
    workers: int
    only_known: bool = False
    if_installed: bool = False  # A kernel whose library is absent is left out, and is no failure.
    allowed: Collection[str] = ()
    scripts: Path | None = None
    patience: Patience = Patience()  # noqa: RUF009


class Session:
    def __init__(self, request: Request) -> None:
        self._request, device = request, request.target.device
        self._searchers = {
            name: Searcher(name, SUBJECTS[name], device, request.plan) for name in request.kernels
        }
        self._workers: list[Worker] = []
        self._absent: set[str] = set()
        self._known_names: dict[int, str] = {}  # By the id of a cause.
        self._is_stopped = False

    def run(self, meanwhile: Callable[[Report], None] | None = None) -> None:
        """`meanwhile` gets a report now and then. After an interruption, `report` has what was found."""
        request, began = self._request, time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(request.workers) as pool:
            pending = {pool.submit(self._with_worker, *job) for job in self._jobs()}
            try:
                while pending := concurrent.futures.wait(pending, PROGRESS_SECONDS).not_done:
                    say(f"{time.monotonic() - began:.0f} s: {self._progress()}")
                    if meanwhile:
                        meanwhile(self._report(None).model_copy(update={"interrupted": True}))
            except BaseException:
                self._is_stopped = True
                for worker in self._workers:
                    worker.stop()
                raise

    def report(self) -> Report:
        """It also writes the scripts."""
        return self._report(self._request.scripts)

    def _report(self, scripts: Path | None) -> Report:
        searches = [
            self._finished(each, scripts)
            for name, each in self._searchers.items()
            if name not in self._absent
        ]
        return Report(seed=self._request.plan.seed, searches=searches, interrupted=self._is_stopped)

    def _jobs(self) -> list[Job]:
        request, searchers = self._request, list(self._searchers.values())
        if request.only_known:
            return [*self._jobs_of_known_faults()]
        # With more kernels than workers, they take turns and share the time.
        seconds = request.plan.seconds / math.ceil(len(searchers) / request.workers)
        slowest_first = sorted(searchers, key=lambda each: -each.subject.compile_seconds)
        lanes = itertools.islice(itertools.cycle(slowest_first), max(request.workers, len(searchers)))
        return [(each, lambda searcher, worker: searcher.work(worker, seconds)) for each in lanes]

    def _jobs_of_known_faults(self) -> Iterator[Job]:
        """A kernel with many of them gets more workers."""
        faults = {name: known.of(name, self._request.target.device) for name in self._searchers}
        total = sum(map(len, faults.values()))
        for name, own in sorted(faults.items(), key=lambda item: -len(item[1])):
            lanes = min(len(own), max(1, round(self._request.workers * len(own) / total)))
            for lane in range(lanes):
                yield self._searchers[name], functools.partial(self._rerun_known, own[lane::lanes])

    def _with_worker(self, searcher: Searcher, work: Callable[[Searcher, Worker], None]) -> None:
        search, request = searcher.tally.search, self._request
        if self._is_stopped:
            return
        try:
            with contextlib.closing(Worker(request.target, search.kernel, request.patience)) as worker:
                self._workers.append(worker)
                with contextlib.suppress(OutOfTime):
                    work(searcher, worker)
                if worker.stack:
                    search.device, search.versions = worker.stack["device"], worker.stack["versions"]
        except Unusable as reason:
            search.unusable = str(reason)
            if reason.is_absent and request.if_installed:
                self._absent.add(search.kernel)
        except Exception:
            searcher.tally.error(traceback.format_exc().strip())

    def _rerun_known(self, faults: list[known.Known], searcher: Searcher, worker: Worker) -> None:
        search = searcher.tally.search
        for fault in faults:
            calls = fault.calls
            outcome = rerun(worker, calls, bool(calls.earlier), math.inf)
            searcher.tally.count(calls.case, outcome)
            if outcome.fault:
                cause = Cause(calls, outcome, calls.case, 0, frozenset(traits(calls.case)))
                searcher.causes.all.append(cause)
                self._known_names[id(cause)] = fault.name
            elif outcome.status == "right":
                search.absent.append(fault.name)
            elif outcome.status != "error":
                search.untried[fault.name] = outcome.reason or outcome.status
            if calls.earlier:
                worker.renew()

    def _progress(self) -> str:
        return "; ".join(
            f"{name} {each.tally.search.judged:,} judged, {len(each.causes.all)} found"
            for name, each in self._searchers.items()
            if name not in self._absent
        )

    def _finished(self, searcher: Searcher, scripts: Path | None) -> Search:
        search, request = searcher.tally.snapshot(), self._request
        for number, cause in enumerate(searcher.causes.all, 1):
            finding = cause.finding()
            finding.known = self._known_names.get(id(cause)) or known.name_of(search.kernel, cause)
            finding.allowed = finding.known in request.allowed
            if scripts:
                words = re.sub(r"\W+", "-", finding.known or finding.fault.symptom).removeprefix(
                    f"{search.kernel}-"
                )
                prefix = "known" if request.only_known else f"{request.plan.seed}-{number}"
                path = scripts / f"{search.kernel}-{prefix}-{words}.py"
                files.write(
                    path, script.write(finding, search, searcher.subject, searcher.device), script.SCRIPT
                )
                finding.script = str(path)
            search.findings.append(finding)
        return search
