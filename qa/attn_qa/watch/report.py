"""What the witness saw in one command, as a record and as a page."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from attn_qa.model.observed import Observed
from attn_qa.model.result import CallKind, Checking, KernelCalls, Verification
from attn_qa.model.wording import some
from attn_qa.report.page import Bad, Block, Cell, Good, Line, Paragraph, Table, Verbatim
from attn_qa.run import calls as counting
from attn_qa.run.calls import Call, Calls, Origin
from attn_qa.run.outcomes import Outcomes

_SHOWN = 5
_LINES_SHOWN = 3
_LIMITS = (
    "The witness starts through PYTHONPATH, in Python 3.10 or newer. It cannot follow "
    "`python -I`, `-E` or `-S`, a shell script that replaces PYTHONPATH, a container, or another machine."
)


class Kernel(BaseModel):
    """One kernel, from one place, on one kind of device."""

    kernel: str
    version: str | None
    source: str
    device: str | None
    calls: list[KernelCalls]
    uncounted: dict[str, int]  # By reason.
    tests: list[str]  # The passing tests that called it.
    verification: Verification | None
    dtypes: list[str] = []
    called_from: list[str] = []  # Lines of the user's own code.
    fallback_reasons: list[str] = []  # Why its library took no other kernel, in the library's words.


class Report(BaseModel):
    version: Literal[1] = 1
    command: list[str]
    exit_status: int  # The command's own.
    problems: list[str]  # Why it failed, besides its exit status.
    processes: int  # The Python processes that were watched.
    kernels: list[Kernel]
    wrong_answers: list[dict[str, Any]]
    passed_tests: list[str]
    flaky_tests: list[str]
    unwatched: list[str]
    recording: list[str] = []  # What --record wrote, and what it left out.
    kinds: list[CallKind] = []
    seconds: float | None = None  # The command's.
    checking: Checking | None = None
    observed: Observed | None = None  # None in a report from before `attn-qa init --from`.

    @property
    def passed(self) -> bool:
        return not (self.exit_status or self.problems)


def kernels(calls: Calls) -> list[Kernel]:
    groups: dict[tuple[str, Origin, str | None], Calls] = defaultdict(Calls)

    def group(call: Call) -> Calls:
        return groups[call.kernel, call.origin, call.device_name or call.device]

    for call, times in calls.counted.items():
        group(call).counted[call] = times
    for uncounted, times in calls.uncounted.items():
        group(uncounted[0]).uncounted[uncounted] = times
    for verdict, times in calls.verdicts.items():
        group(verdict[0]).verdicts[verdict] = times
    for check, times in calls.checks.items():
        group(check[0]).checks[check] = times
    for caller in calls.callers:
        groups[caller.kernel, caller.origin, caller.device].callers.add(caller)
    return sorted((_kernel(*key, own) for key, own in groups.items()), key=lambda each: each.kernel)


def _kernel(name: str, origin: Origin, device: str | None, calls: Calls) -> Kernel:
    uncounted: Counter[str] = Counter()
    for (_, reason), times in calls.uncounted.items():
        uncounted[reason] += times
    version: str | None
    if origin.hub:
        source, version = f"kernels: {origin.hub[0]}", origin.hub[1][:12]
    else:
        source, version = (origin.package if origin.installed else origin.file) or "unknown", origin.version
    return Kernel(
        kernel=name,
        version=version,
        source=source,
        device=device,
        calls=counting.by_rank([calls]),
        uncounted=uncounted,
        tests=list(counting.by_test([calls])),
        verification=counting.verification([calls]).get(name),
        dtypes=sorted({caller.dtype for caller in calls.callers if caller.dtype}),
        called_from=sorted(
            {caller.line.removeprefix(f"{os.getcwd()}/") for caller in calls.callers if caller.line}
        ),
        fallback_reasons=sorted({reason for caller in calls.callers for reason in caller.reasons}),
    )


def page(report: Report, calls: Calls, tests: Outcomes, expected: Sequence[str]) -> Iterator[Block]:
    if not report.processes:
        yield Paragraph(
            f"Nothing could be watched: the command started no Python that loaded the witness. {_LIMITS}"
        )
    elif not report.kernels:
        yield Paragraph(f"No kernel call was seen. Python processes watched: {report.processes}.")
    else:
        verified = any(kernel.verification for kernel in report.kernels)
        columns = ["Kernel", "Version", "From", "Device", "Dtype", "Called from"]
        columns += ["Rank"] * any(each.world_size for kernel in report.kernels for each in kernel.calls)
        columns += ["Forward", "Backward"]
        columns += ["Tests"] * bool(tests.started) + ["Verified"] * verified
        rows = [_row(kernel, report) for kernel in report.kernels]
        yield Table(columns, [[row[column] for column in columns] for row in rows])
    yield from map(Paragraph, _notes(report, expected))
    for wrong in calls.wrong[:_SHOWN]:
        yield Paragraph(Bad(str(wrong).partition("\n")[0]))
        yield Verbatim(wrong.detail)
    yield from (Paragraph(Bad(problem)) for problem in report.problems)
    if report.exit_status:
        yield Paragraph(Bad(f"the command exited with status {report.exit_status}"))
    yield Paragraph(("attn-qa: ", Good("passed") if report.passed else Bad("failed")))


def _row(kernel: Kernel, report: Report) -> dict[str, Cell]:
    ranks: dict[tuple[int | None, int | None], Counter[str]] = defaultdict(Counter)
    for entry in sorted(kernel.calls, key=lambda entry: (entry.world_size or 0, entry.rank or 0)):
        ranks[entry.rank, entry.world_size][entry.direction] += entry.calls
    names: list[Line] = [f"{rank} of {size}" if size else "-" for rank, size in ranks]
    lines: list[Line] = list(kernel.called_from[:_LINES_SHOWN])
    if more := kernel.called_from[_LINES_SHOWN:]:
        lines.append(f"and {len(more)} more")
    checked = kernel.verification or Verification()
    return {
        "Kernel": kernel.kernel,
        "Version": kernel.version or "-",
        "From": kernel.source,
        "Device": kernel.device or "-",
        "Dtype": list(kernel.dtypes) or "-",
        "Called from": lines or "-",
        "Rank": names or "-",
        "Forward": [str(each["forward"]) for each in ranks.values()] or "0",
        "Backward": [str(each["backward"]) for each in ranks.values()] or "0",
        "Tests": f"{len(kernel.tests)} of {len(report.passed_tests)}",
        "Verified": (
            f"{checked.verified} right" + (f", {checked.in_part} in part" if checked.in_part else ""),
            *([", ", Bad(f"{checked.wrong} wrong")] if checked.wrong else []),
        ),
    }


def _notes(report: Report, expected: Sequence[str]) -> Iterator[str]:
    for kernel in report.kernels:
        for reason, times in kernel.uncounted.items():
            yield f"{kernel.kernel}: {times} more calls do not count: {reason}"
        if kernel.fallback_reasons:
            yield f"{kernel.kernel} was chosen because: {' '.join(kernel.fallback_reasons)}"
        if kernel.verification:
            yield f"{kernel.kernel} answers: {kernel.verification.summary}"
            yield f"{kernel.kernel} was checked for {kernel.verification.shares}"
    if report.checking and report.seconds:
        yield report.checking.summary(report.seconds)
    for name in dict.fromkeys(expected):
        calling = {test for kernel in report.kernels if kernel.kernel == name for test in kernel.tests}
        if others := set(report.passed_tests) - calling:
            yield f"{len(others)} passing tests did not call {name}: {some(others)}"
    if report.flaky_tests:
        yield f"{len(report.flaky_tests)} flaky, having failed before they passed: {some(report.flaky_tests)}"
    yield from (note for note in report.unwatched if not any(note in each for each in report.problems))
    yield from report.recording
