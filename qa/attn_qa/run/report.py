"""Turn a suite's evidence into its result's fields, a JUnit file and a few closing lines."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from attn_qa import files
from attn_qa.matrix import Matrix, Suite
from attn_qa.model.result import Counts, Failure, Part, Result, Run
from attn_qa.report.text import printable
from attn_qa.run import calls
from attn_qa.run.evidence import MARKED, Evidence

_SHOWN = 10
_NOT_ALLOWED_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def tally(matrix: Matrix, suite: Suite, runs: Sequence[Evidence]) -> dict[str, Any]:
    """Each figure is over all the runs: a test that two of them ran counts twice."""
    failures = [failure for run in runs for failure in _failures(run)]
    kinds = ("collected", "passed", "skipped", "xfailed", "deselected", "flaky")
    counts = {kind: sum(len(getattr(run.tests, kind)) for run in runs) for kind in kinds}
    witnessed = [run.calls for run in runs]
    skip_reasons: Counter[str] = Counter()
    calling: Counter[str] = Counter()
    not_calling: list[str] = []
    for run in runs:
        skip_reasons.update({reason: len(tests) for reason, tests in run.tests.left_out.items()})
        passed = run.tests.passed
        pairs = {(call.kernel, call.test) for call in run.calls.counted if call.test in passed}
        calling.update(kernel for kernel, _ in pairs)
        for kernel in matrix.witnessed_kernels(suite)[:1]:
            not_calling += (test for test in sorted(passed) if (kernel, test) not in pairs)
    return {
        "counts": Counts(failed=len(failures), **counts),
        "failures": failures,
        "skip_reasons": skip_reasons,
        "kernel_calls": [
            entry
            for name in suite.environment
            for entry in calls.by_rank(
                (run.calls for run in runs if run.environment == name),
                environment=name if len(suite.environment) > 1 else None,
            )
        ],
        "runs": [_figures(run) for run in runs],
        "calls_by_test": calls.by_test(witnessed),
        "calling": dict(sorted(calling.items())),
        "not_calling": not_calling,
        "uncounted": calls.reasons_uncounted(witnessed),
        "flaky": [test for run in runs for test in sorted(run.tests.flaky)],
        "verification": calls.verification(witnessed),
        "world_sizes": sorted({size for run in witnessed for size in run.worlds}),
        "splits": [split for run in runs for split in run.tests.splits],
        "parts": [
            Part(
                run=run.label,
                collection=shard[0],
                collected=shard[1],
                tests=tuple(sorted(run.tests.collected)),
            )
            for run in runs
            if (shard := run.tests.shard)
        ],
        "durations": {
            test: round(seconds, 2) for run in runs for test, seconds in sorted(run.tests.seconds.items())
        },
    }


def _figures(run: Evidence) -> Run:
    passed = run.tests.passed
    called = {
        (name, call.test)
        for call in run.calls.counted
        if call.test in passed
        for name in (call.kernel, f"{call.kernel} {call.direction}")
    }
    return Run(
        environment=run.environment,
        step=run.step,
        passed=len(passed),
        calling=Counter(sorted(name for name, _ in called)),
        world_sizes=tuple(sorted(run.calls.worlds)),
        ran=tuple(sorted({call.kernel for call in run.calls.ran})),
        devices=tuple(sorted({call.device for call in run.calls.ran if call.device})),
        used_gpu=run.used_gpu,
        kinds=tuple(calls.kinds(run.calls)),
        unwatched=tuple(run.calls.blind_spots),
        checking=calls.checking(run.calls),
        seconds=round(run.process.seconds, 2),
    )


def _failures(run: Evidence) -> Iterator[Failure]:
    yield from run.tests.failures.values()
    for test in run.tests.running:
        message = f"pytest {'ended' if run.is_command else run.process.ending} during this test"
        yield Failure(test=test, message=message, file=test.partition("::")[0])


def write_junit(path: Path, result: Result, runs: Sequence[Evidence]) -> None:
    """pytest's reports, and one more case for the verdict: a viewer must not show a failed suite as green."""
    root = ElementTree.Element("testsuites", name=result.suite)
    for label, report in ((run.label, report) for run in runs for report in run.junit):
        with contextlib.suppress(ElementTree.ParseError):  # pytest died while it wrote its report.
            for suite in ElementTree.fromstring(report).iter("testsuite"):
                suite.set("name", f"{result.suite} {label}".strip())
                root.append(suite)
    failed = result.status != "passed"
    verdict = ElementTree.SubElement(root, "testsuite", name="attn-qa", tests="1", failures=str(int(failed)))
    case = ElementTree.SubElement(verdict, "testcase", classname=result.suite, name="verdict")
    if failed:
        failure = ElementTree.SubElement(case, "failure", message=result.status)
        failure.text = _NOT_ALLOWED_IN_XML.sub("?", "\n".join(result.reasons))
    files.write(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True), files.JUNIT)


def describe(result: Result, kernels: Sequence[str], path: Path) -> str:
    """`kernels` are those that the suite must call, its own first."""
    counts = ", ".join(f"{count} {kind}" for kind, count in result.counts if count and kind != "collected")
    seen = dict.fromkeys((entry.kernel, entry.direction) for entry in result.kernel_calls)
    witnessed = ", ".join(f"{kernel} {way} {result.calls(kernel, way)}" for kernel, way in seen)
    lines = [*result.reasons]
    # pytest has shown these as passed.
    lines += [f"{each.test}: {each.message}" for each in result.failures if each.message.startswith(MARKED)][
        :_SHOWN
    ]
    if witnessed:
        lines.append(f"kernel calls: {witnessed}")
    elif result.launches_nothing:
        lines.append("launches no kernel, as the matrix says")
    if result.counts.passed and kernels:
        calling = (
            f"{result.tests_calling(kernels[0])} of {result.counts.passed} passing tests called {kernels[0]}"
        )
        lines.append(f"{calling}; these did not:" if result.not_calling else calling)
        lines += [f"  {test}" for test in result.not_calling[:_SHOWN]]
        if len(result.not_calling) > _SHOWN:
            lines.append(f"  and {len(result.not_calling) - _SHOWN} more, under not_calling in the result")
    for kernel, each in result.verification.items():
        lines += [f"{kernel} answers: {each.summary}", f"{kernel} was checked for {each.shares}"]
    lines += [run.checking.summary(run.seconds) for run in result.runs or () if run.checking and run.seconds]
    if result.counts.passed:
        lines.append(
            f"{result.counts.flaky} flaky" + (f", {result.gpu_minutes} GPU minutes" if result.gpus else "")
        )
    lines += [f"concession {concession.kind}: {concession.detail}" for concession in result.concessions]
    if result.status in ("failed", "broken"):
        lines.append(f"repeat with: {result.command}")
    lines.append(f"result: {path}")
    gpu = f" ({result.gpus[0].name})" if result.gpus else ""
    heading = f"{result.key.title}{gpu}: {result.status}" + (f" ({counts})" if counts else "")
    return printable("\n  ".join([heading, *lines]))
