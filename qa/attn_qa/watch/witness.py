"""Run one command under the witness, and judge what it called."""

import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa.errors import QaError
from attn_qa.model import verifying
from attn_qa.model.kernel import BUILT_IN, KernelFamily
from attn_qa.model.observed import Asked
from attn_qa.model.recording import Recording
from attn_qa.process import say
from attn_qa.report.text import printable
from attn_qa.run import evidence, witnessing
from attn_qa.run.calls import Calls, checking, kinds, verification
from attn_qa.run.lookout import Lookout
from attn_qa.run.outcomes import Outcomes
from attn_qa.watch import command, expectations, observing, recording, report
from attn_qa.watch.expectations import NamedKernel


@dataclass(frozen=True)
class Request:
    words: Sequence[str]
    families: Mapping[str, KernelFamily]
    expected: Sequence[NamedKernel]
    forbidden: Sequence[NamedKernel]
    verify: bool
    allowed_unverified: Sequence[str]
    save_faults: Path | None
    record: Path | None
    budget: float
    seed: int
    observe: bool = False  # Whether the report is to hold what `attn-qa init --from` needs.

    @property
    def must_see_everything(self) -> bool:
        return self.verify or bool(self.forbidden)

    @property
    def asked(self) -> Asked:
        return Asked(
            expected=tuple(each.kernel for each in self.expected),
            forbidden=tuple(map(str, self.forbidden)),
            verify=self.verify,
            allowed_unverified=tuple(self.allowed_unverified),
            kernels={name: each for name, each in self.families.items() if each is not BUILT_IN.get(name)},
        )


def witness(request: Request) -> tuple[report.Report, Calls, Outcomes]:
    # A process that outlives the command may still be writing here.
    with tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        started = time.monotonic()
        status, unwatched = _run(request, folder)
        seconds = time.monotonic() - started
        sessions, calls = evidence.gather(folder, request.families, lambda call: None, command=True)
        events = list(evidence.read_events(folder)) if request.record or request.observe else []
    recorded = recording.join(events) if request.record else None
    calls.unwatched |= unwatched
    if not status and any(each.status is None for each in sessions):  # A script has hidden its crash.
        calls.unwatched.add("pytest ended before it had finished")
    tests = sessions.together()
    problems = [*_problems(request, calls, tests)]
    notes: list[str] = []
    if request.record and recorded:
        problems += _save(recorded, request.record, calls)
        notes += recording.notes(recorded, request.record)
    found = report.Report(
        command=[printable(word) for word in request.words],
        exit_status=status,
        problems=problems,
        processes=calls.processes,
        kernels=report.kernels(calls),
        wrong_answers=[wrong._asdict() for wrong in calls.wrong],
        passed_tests=sorted(tests.passed),
        flaky_tests=sorted(tests.flaky),
        unwatched=calls.blind_spots,
        recording=notes,
        kinds=kinds(calls),
        seconds=round(seconds, 3),
        checking=checking(calls),
    )
    if request.observe:
        try:
            found.observed = observing.observe(request.words, request.asked, seconds, events, sessions, calls)
        except (OSError, ValueError, KeyError) as error:  # The job has run, and must still get its verdict.
            say(f"attn-qa: the report lacks what `init --from` needs, which could not be read: {error!r}")
    return found, calls, tests


def _run(request: Request, folder: Path) -> tuple[int, set[str]]:
    """The exit status, and the processes that were seen to go unwatched."""
    named = [each.kernel for each in (*request.expected, *request.forbidden)]
    settings = {
        "kernels": witnessing.describe_kernels(request.families, named, pytorch=True, verify=request.verify),
        "command": True,
        "callers": True,
        "root": os.getcwd(),
        "observe": request.observe,
        "verify": request.verify,
        "budget": request.budget,
        "seed": request.seed,
        "record": bool(request.record),
        "save_faults": request.save_faults and str(request.save_faults.absolute()),
    }
    variables = witnessing.through_path(folder, settings, os.environ)
    variables = witnessing.begin(folder, settings, variables)
    if not request.must_see_everything:
        return command.run(request.words, variables), set()
    lookout = Lookout(folder)
    with lookout.looking(for_cuda=False):
        status = command.run(request.words, variables)
    if not status:
        lookout.wait_for_stragglers()
    return status, lookout.unwatched


def _problems(request: Request, calls: Calls, tests: Outcomes) -> Iterator[str]:
    yield from expectations.unmet(calls, request.expected, request.forbidden)
    for failure in tests.failures.values():
        if failure.message.startswith(evidence.MARKED):
            yield f"{failure.test}: {failure.message}"
    yield from verifying.wrong_answers(verification([calls]))
    yield from verifying.objections(
        _gaps(request, calls),
        request.allowed_unverified,
        lambda words: f"add --allow-unverified {shlex.quote(words)}",
    )


def _gaps(request: Request, calls: Calls) -> Iterator[verifying.Gap]:
    if request.must_see_everything and not calls.processes:
        yield verifying.Gap("no process could be watched")
    if request.verify:
        yield from verifying.unchecked(kinds(calls), calls.blind_spots)
        yield from verifying.unproven(kinds(calls), request.expected)
    elif request.forbidden:
        yield from verifying.unchecked((), sorted(calls.unwatched | calls.lost))
    elif request.expected:  # A rank that could not report is not known to exist.
        yield from verifying.unchecked((), sorted(calls.lost))


def _save(recorded: Recording, path: Path, calls: Calls) -> Iterator[str]:
    """Yields why it was not saved. The job has run, so its report must still be shown."""
    if calls.lost or not recorded.calls:
        yield f"{min(calls.lost, default='no call could be recorded')}, so {path} was not written"
        return
    try:
        recording.write(recorded, path)
    except QaError as error:
        yield str(error)
