"""Turn a suite's evidence into its result's fields, a JUnit file and a few closing lines."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from attn_qa.model.result import Counts, Failure, KernelCalls, Result
from attn_qa.run.evidence import Evidence

_NOT_ALLOWED_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def tally(runs: Sequence[Evidence]) -> dict[str, Any]:
    by_kernel: Counter[tuple[Any, ...]] = Counter()
    by_test: dict[str, Counter[str]] = {}
    for run in runs:
        for call, times in run.calls.items():
            by_kernel[call.kernel, call.direction, call.world or 0, call.rank] += times
            by_test.setdefault(call.test or "(outside any test)", Counter())[
                f"{call.kernel} {call.direction}"
            ] += times
    failures = [failure for run in runs for failure in _failures(run)]
    kinds = ("collected", "passed", "skipped", "xfailed", "deselected")
    counts = {kind: sum(len(getattr(run, kind)) for run in runs) for kind in kinds}
    return {
        "counts": Counts(failed=len(failures), **counts),
        "failures": failures,
        "skip_reasons": Counter(
            reason for run in runs for reason in (run.skipped | run.xfailed | run.deselected).values()
        ),
        "kernel_calls": [
            KernelCalls(kernel=kernel, direction=direction, calls=calls, rank=rank, world_size=world or None)
            for (kernel, direction, world, rank), calls in sorted(by_kernel.items())
        ],
        "calls_by_test": dict(sorted(by_test.items())),
    }


def _failures(run: Evidence) -> Iterator[Failure]:
    yield from run.failures.values()
    for test in run.running:
        message = f"pytest {run.process.ending} during this test"
        yield Failure(test=test, message=message, file=test.partition("::")[0])


def write_junit(path: Path, result: Result, runs: Sequence[Evidence]) -> None:
    """pytest's reports, and one more case for the verdict: a viewer must not show a failed suite as green."""
    root = ElementTree.Element("testsuites", name=result.suite)
    for run in runs:
        with contextlib.suppress(ElementTree.ParseError):  # pytest died before it wrote its report.
            for suite in ElementTree.fromstring(run.junit).iter("testsuite"):
                suite.set("name", f"{result.suite} {run.label}".strip())
                root.append(suite)
    failed = result.status != "passed"
    verdict = ElementTree.SubElement(root, "testsuite", name="attn-qa", tests="1", failures=str(int(failed)))
    case = ElementTree.SubElement(verdict, "testcase", classname=result.suite, name="verdict")
    if failed:
        failure = ElementTree.SubElement(case, "failure", message=result.status)
        failure.text = _NOT_ALLOWED_IN_XML.sub("?", "\n".join(result.reasons))
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def describe(result: Result, path: Path) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in result.counts if count and kind != "collected")
    where = f"{result.architecture} ({result.gpus[0].name})" if result.gpus else result.architecture
    kernels = dict.fromkeys((calls.kernel, calls.direction) for calls in result.kernel_calls)
    witnessed = ", ".join(f"{kernel} {way} {result.calls(kernel, way)}" for kernel, way in kernels)
    lines = [*result.reasons]
    if witnessed:
        lines.append(f"kernel calls: {witnessed}")
    elif result.launches_nothing:
        lines.append("launches no kernel, as the matrix says")
    lines += [f"concession {concession.kind}: {concession.detail}" for concession in result.concessions]
    if result.status in ("failed", "broken"):
        lines.append(f"repeat with: {result.command}")
    lines.append(f"result: {path}")
    heading = f"{result.suite} on {where}: {result.status}" + (f" ({counts})" if counts else "")
    return "\n  ".join([heading, *lines])
