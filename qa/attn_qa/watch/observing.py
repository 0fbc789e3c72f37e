"""Gather what a run showed beside its kernels, for the report that `attn-qa init --from` reads."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attn_qa import masking, repository
from attn_qa.ci.github import watched
from attn_qa.model.kernel import BUILT_IN
from attn_qa.model.observed import Asked, KernelUse, Observed, PytestRun
from attn_qa.model.result import Counts, Gpu
from attn_qa.run import hardware
from attn_qa.run.calls import Call, Calls
from attn_qa.run.evidence import is_a_test_itself
from attn_qa.run.outcomes import Sessions
from attn_qa.watch import packages, variables

Events = Sequence[tuple[str, dict[str, Any]]]
_SCRIPTS = (".py", ".sh", ".bash")


def observe(
    words: Sequence[str], asked: Asked, seconds: float, events: Events, sessions: Sessions, calls: Calls
) -> Observed:
    root, tests = repository.root_of(Path.cwd()), sessions.together()
    processes = [event for kind, event in events if kind == "python"]
    pythons, kernels = packages.pythons(processes), tuple(_kernels(calls))
    names = [str(root), repr(pythons), repr(asked), *BUILT_IN, *(repr(each.hub) for each in kernels)]
    names += (path for each in sessions for path in each.paths)
    shown, withheld = _variables(words, _sources(words, processes, root), names, root)
    capabilities = sorted(calls.contexts | {str(call.device) for call in calls.ran if _on_a_gpu(call)})
    visible = hardware.detect().visible if capabilities else ()
    itself = int(is_a_test_itself(tests, calls))
    return Observed(
        repository=str(root),
        folder=os.path.relpath(Path.cwd(), root),
        seconds=round(seconds, 1),
        scheduled=watched.is_scheduled(),
        asked=asked,
        pythons=pythons,
        variables=shown,
        withheld=tuple(withheld),
        gpus=tuple(Gpu(name=gpu.name, capability=gpu.capability) for gpu in visible),
        capabilities=tuple(capabilities),
        ranks=max(calls.worlds, default=0),
        pytest_runs=tuple(
            PytestRun(
                arguments=each.arguments,
                named=each.named,
                paths=tuple(map(_from_here, each.paths)),
                root=each.root,
            )
            for each in sessions
            if each.testing
        ),
        counts=Counts(
            collected=len(tests.collected) + itself,
            passed=len(tests.passed) + itself,
            failed=len(tests.failures),
            skipped=len(tests.skipped),
            xfailed=len(tests.xfailed),
            deselected=len(tests.deselected),
            flaky=len(tests.flaky),
        ),
        skip_reasons={reason: len(names) for reason, names in sorted(tests.left_out.items())},
        gpu_tests=tuple(sorted(tests.passed & set(_gpu_tests(events, sessions, calls)))),
        kernels=kernels,
    )


def _variables(
    words: Sequence[str], sources: Sequence[Path], names: Sequence[str], root: Path
) -> tuple[dict[str, str], list[str]]:
    """The values that are not shown are masked from now on, but never in the `names` that a suite needs."""
    texts = [path.read_text(errors="replace") for path in sources]
    masking.learn(public=map(masking.mask, names))
    variables.hide_credentials(os.environ)
    shown, withheld = variables.of_the_tests(os.environ, texts, root)
    masking.learn(public=map(masking.mask, [*words, *shown.values()]))
    variables.hide_withheld((os.environ[name] for name in withheld), texts)
    return shown, withheld


def _on_a_gpu(call: Call) -> bool:
    return call.device not in (None, "cpu")


def _from_here(path: str) -> str:
    file, separator, test = path.partition("::")
    return os.path.relpath(file) + separator + test


def _sources(words: Sequence[str], processes: Sequence[dict[str, Any]], root: Path) -> list[Path]:
    files = {file for process in processes for file in process["modules"].values()}
    paths = {Path(file).resolve() for file in (*files, *words) if file.endswith(_SCRIPTS)}
    own = (path for path in paths if path.is_relative_to(root) and "-packages/" not in str(path))
    return list(filter(os.path.isfile, own))


def _gpu_tests(events: Events, sessions: Sessions, calls: Calls) -> Iterator[str]:
    yield from (call.test for call in calls.counted if _on_a_gpu(call))
    for kind, event in events:
        if kind == "used gpu" and (tests := sessions.of(event["attempt"])):
            yield tests.test_of[event["attempt"]]


def _kernels(calls: Calls) -> Iterator[KernelUse]:
    groups: dict[tuple[Any, ...], list[Call]] = defaultdict(list)
    for call in calls.counted:
        origin = call.origin
        key = call.kernel, call.direction, call.device, origin.package, origin.installed, origin.hub
        groups[key].append(call)
    for (kernel, direction, device, package, installed, hub), own in sorted(groups.items(), key=repr):
        yield KernelUse(
            kernel=kernel,
            direction=direction,
            device=device,
            package=package,
            installed=installed,
            hub=hub,
            in_every_rank=calls.ranks <= {(call.rank, call.world) for call in own},
            tests=tuple(sorted({call.test for call in own})),
        )
