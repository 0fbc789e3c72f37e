"""Run one command under the witness, and judge what it called."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa.model.kernel import KernelFamily
from attn_qa.report.text import printable
from attn_qa.run import evidence, witnessing
from attn_qa.run.calls import Calls
from attn_qa.run.outcomes import Outcomes
from attn_qa.standalone import command, expectations, recording, report
from attn_qa.standalone.expectations import Named


@dataclass(frozen=True)
class Request:
    words: Sequence[str]
    families: Mapping[str, KernelFamily]
    expected: Sequence[Named]
    forbidden: Sequence[Named]
    verify: bool
    save_faults: Path | None
    record: Path | None = None


def witness(request: Request) -> tuple[report.Report, Calls, Outcomes]:
    # A process that outlives the command may still be writing here.
    with tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        witnessing.install_on_path(folder / "path")
        settings = {
            "kernels": witnessing.describe_kernels(request.families, request.families),
            "command": True,
            "python_path": str(folder / "path"),
            "verify": request.verify,
            "record": bool(request.record),
            "save_faults": request.save_faults and str(request.save_faults.absolute()),
        }
        path = os.pathsep.join(filter(None, [str(folder / "path"), os.environ.get("PYTHONPATH")]))
        status = command.run(request.words, witnessing.begin(folder, settings) | {"PYTHONPATH": path})
        tests, calls = evidence.gather(folder, request.families, lambda call: None, command=True)
        recorded = recording.join(evidence.read_events(folder)) if request.record else None
    kernels = report.kernels(calls)
    problems = [*expectations.unmet(calls, request.expected, request.forbidden)]
    problems += [
        f"{each.test}: {each.message}"
        for each in tests.failures.values()
        if each.message.startswith(evidence.MARKED)
    ]
    for kernel in kernels:
        if kernel.verification and kernel.verification.wrong:
            problems.append(
                f"{kernel.kernel} was wrong in {kernel.verification.wrong} of the calls that were checked"
            )
    if (request.forbidden or request.verify) and (calls.unwatched or not calls.processes):
        problems.append("--forbid and --verify cannot vouch for what was not watched")
    if request.record and recorded:
        if recorded.calls:
            recording.write(recorded, request.record)
        else:
            problems.append(f"no call could be recorded, so {request.record} was not written")
    found = report.Report(
        command=[printable(word) for word in request.words],
        exit_status=status,
        problems=problems,
        processes=calls.processes,
        kernels=kernels,
        wrong_answers=[wrong._asdict() for wrong in calls.wrong],
        passed_tests=sorted(tests.passed),
        flaky_tests=sorted(tests.flaky),
        unwatched=sorted(calls.unwatched),
        recording=[*recording.notes(recorded, request.record)] if request.record and recorded else [],
    )
    return found, calls, tests
