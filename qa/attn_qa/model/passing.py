"""The rules that a run must meet to pass. The runner and the gate both apply them, to the same figures.

Each function gives the reasons that its rule is not met. `faults` judges one result. `whole_suite` judges a
suite's shards together, or its one result.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from packaging.version import InvalidVersion

from attn_qa.model import verifying
from attn_qa.model.architecture import Architecture
from attn_qa.model.kernel import GENERATIONS, PYTORCH_ONLY
from attn_qa.model.matrix import Matrix
from attn_qa.model.result import KernelCalls, Part, Result, Run
from attn_qa.model.skips import is_allowed
from attn_qa.model.suite import Suite
from attn_qa.model.wording import some


def forbidden_skips(
    suite: Suite, counts: Mapping[str, int], tests: Mapping[str, Iterable[str]] | None = None
) -> Iterator[str]:
    """Both mappings are by reason."""
    for reason, count in counts.items():
        if not is_allowed(reason, suite.allowed_skips):
            named = f": {some(tests[reason])}" if tests else ""
            yield f"{count} left out for a reason not in allowed_skips, {reason!r}{named}"


def faults(matrix: Matrix, suite: Suite, result: Result) -> Iterator[str]:
    """What no other shard can make up for."""
    if result.flaky and "flaky" not in matrix.permitted_concessions(suite):
        yield (
            f"{len(result.flaky)} flaky, having failed before they passed, "
            f"and `concessions` does not permit flaky: {some(result.flaky)}"
        )
    yield from verifying.wrong_answers({name.upper(): each for name, each in result.verification.items()})
    runs = [run for environment in suite.environment for run in result.runs_in(environment)]
    ran = {entry.kernel for entry in result.kernel_calls}.union(*(run.ran for run in runs))
    if suite.launches_nothing and (launched := ran - PYTORCH_ONLY):
        yield f"the matrix says launches_nothing, but {some(launched)} ran"
    generation = matrix.generation(suite)
    for other in sorted(ran.intersection(GENERATIONS.values()) - {generation, *suite.witness}):
        yield f"{other.upper()} ran in a suite of generation {generation}, whose `witness` does not name it"
    architecture = matrix.architectures[result.architecture]
    if elsewhere := {device for run in runs for device in run.devices if not architecture.is_device(device)}:
        yield f"kernels ran on {some(elsewhere)}, but {architecture.name} is {architecture.capability}"
    if suite.verify:
        kinds = [kind for run in runs for kind in run.kinds]
        yield from _unverified(
            suite, verifying.unchecked(kinds, (why for run in runs for why in run.unwatched))
        )


def whole_suite(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    yield from floors(matrix, suite, results)
    yield from unwitnessed(matrix, suite, results)
    if any(result.shard for result in results):
        yield from _incomplete_shards(results)


def part_of_suite(matrix: Matrix, suite: Suite, result: Result) -> Iterator[str]:
    """In place of `whole_suite`, for a run of some chosen tests. The gate accepts no such run."""
    if not result.counts.passed:
        yield "0 passed, but min_passed is 1"
    if result.generation in matrix.witnessed_kernels(suite) and not result.tests_calling(result.generation):
        yield never_ran(result.generation, [result], result.kernel_calls)
    runs = result.runs or ()
    yield from _unused_gpu(matrix, result, runs)
    if suite.verify:
        yield from _unverified(suite, verifying.unproven([kind for run in runs for kind in run.kinds], ()))


def floors(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    passed = sum(result.counts.passed for result in results)
    if passed < suite.min_passed:
        yield f"{passed} passed, but min_passed is {suite.min_passed}"
    for kernel in matrix.witnessed_kernels(suite)[:1]:
        for floor, calling in calling_counts(suite, kernel, results).items():
            # `unwitnessed` has more to say of a floor of 1.
            if getattr(suite, floor) > max(calling, 1):
                called = " ".join([kernel.upper(), *floor.split("_")[2:]])
                others = some(test for result in results for test in result.not_calling)
                yield (
                    f"{calling} of {passed} passing tests called {called}, but {floor} is "
                    f"{getattr(suite, floor)}" + (f"; these did not: {others}" if others else "")
                )


def calling_counts(suite: Suite, kernel: str, results: Sequence[Result]) -> dict[str, int]:
    """The number of tests that each floor on calls is compared with."""
    either, forward, backward = (
        sum(result.tests_calling(kernel, direction) for result in results)
        for direction in (None, "forward", "backward")
    )
    # A test that calls only backward needs another that calls forward, or forward has fallen back.
    calling = min(either, 2 * forward) if "forward" in suite.directions else either
    return {"min_calling": calling, "min_calling_forward": forward, "min_calling_backward": backward}


def unwitnessed(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    """What each environment must show by itself."""
    for environment in suite.environment:
        for reason in dict.fromkeys(_unwitnessed_in(environment, matrix, suite, results)):
            yield f"{environment}: {reason}" if len(suite.environment) > 1 else reason


def _unwitnessed_in(
    environment: str, matrix: Matrix, suite: Suite, results: Sequence[Result]
) -> Iterator[str]:
    runs = [run for result in results for run in result.runs_in(environment)]
    kernels = matrix.witnessed_kernels(suite)
    calls = [entry for result in results for entry in result.kernel_calls if entry.calls]
    calls = [entry for entry in calls if entry.environment in (None, environment)]
    for kernel in kernels:
        own = [entry for entry in calls if entry.kernel == kernel]
        if not own:
            yield never_ran(kernel, results, calls)
        elif missing := _missing_directions(suite.directions, own):
            yield f"{kernel.upper()} was not witnessed {missing}"
        elif kernel == kernels[0]:
            sizes = {size for run in runs for size in run.world_sizes}
            sizes |= {entry.world_size for entry in own if entry.world_size}
            if suite.context_parallel and max(sizes, default=1) < 2:
                yield f"the matrix says context_parallel, but {kernel.upper()} never ran in two or more ranks"
            yield from silent_ranks(kernel, suite.directions, own, sizes)
    # Shards run on several machines. With no kernel whose calls are counted, each must show its own GPU.
    for result in results:
        yield from _unused_gpu(matrix, result, runs if kernels else result.runs_in(environment))
    if suite.verify:
        required = [(kernel, direction) for kernel in kernels for direction in suite.directions]
        yield from _unverified(
            suite, verifying.unproven([kind for run in runs for kind in run.kinds], required)
        )


def _unused_gpu(matrix: Matrix, result: Result, runs: Sequence[Run]) -> Iterator[str]:
    architecture = matrix.architectures[result.architecture]
    if architecture.needs_gpu and any(run.passed for run in runs) and not any(run.used_gpu for run in runs):
        yield (
            f"the GPU was not used: no kernel was witnessed on {architecture.name}, and no process had "
            "a CUDA context on it. Can this environment's torch reach the GPU?"
        )


def _unverified(suite: Suite, gaps: Iterable[verifying.Gap]) -> Iterator[str]:
    return verifying.objections(
        gaps, suite.allowed_unverified, lambda words: f"add {json.dumps(words)} to allowed_unverified"
    )


def never_ran(kernel: str, results: Sequence[Result], calls: Iterable[KernelCalls]) -> str:
    name = kernel.upper()
    reason = f"no {name} test ran: {name} was not witnessed in any passing test's call on real tensors"
    if others := {entry.kernel.upper() for entry in calls}:
        reason += f"; only {some(others)} ran"
    if uncounted := {why for result in results for why in result.uncounted.get(kernel, ())}:
        reason += f"; these calls do not count: {'; '.join(sorted(uncounted))}"
    return reason


def silent_ranks(
    kernel: str, directions: Sequence[str], calls: Sequence[KernelCalls], world_sizes: Iterable[int]
) -> Iterator[str]:
    for size in sorted(world_sizes):
        for rank in range(size):
            own = [entry for entry in calls if (entry.rank, entry.world_size) == (rank, size)]
            if missing := _missing_directions(directions, own):
                yield f"{kernel.upper()} was not witnessed {missing} in rank {rank} of {size}"


def _missing_directions(directions: Sequence[str], calls: Iterable[KernelCalls]) -> str:
    seen = {entry.direction for entry in calls}
    return " or ".join(direction for direction in directions if direction not in seen)


def _incomplete_shards(results: Sequence[Result]) -> Iterator[str]:
    runs: dict[str, list[Part]] = defaultdict(list)
    for result in results:
        for part in result.parts:
            runs[part.run].append(part)
    if not runs:
        yield "its shards do not record which tests they ran"
    for run, parts in runs.items():
        where = f" in {run}" if run else ""
        times = Counter(test for part in parts for test in part.tests)
        if len(parts) != len(results) or len({part.collection for part in parts}) > 1:
            yield f"its shards did not collect the same tests{where}; test ids must not differ between jobs"
        elif twice := [test for test, count in times.items() if count > 1]:
            yield f"more than one shard ran{where}: {some(twice)}"
        elif len(times) != parts[0].collected:
            yield f"its shards ran {len(times)} of the {parts[0].collected} tests collected{where}"


def missing_groups(results: Iterable[Result]) -> Iterator[str]:
    """Tests that a plugin such as pytest-split divides must all run, in whichever suites."""
    groups: dict[tuple[Any, ...], set[int]] = defaultdict(set)
    suites: dict[tuple[Any, ...], set[str]] = defaultdict(set)
    for result in results:
        for split in result.splits:
            key = (split.groups, split.collection, result.architecture, result.generation, result.variant)
            groups[key].add(split.group)
            suites[key].add(result.suite)
    for key, seen in groups.items():
        if len(seen) != key[0]:
            yield f"the tests of {some(suites[key])} are split {key[0]} ways, and only {len(seen)} ran"


def wrong_hardware(result: Result, architecture: Architecture) -> Iterator[str]:
    """A result's architecture is only a name. Its GPUs are the evidence."""
    if not architecture.needs_gpu:
        return
    needed = f"{architecture.name} needs capability {architecture.capability}"
    if not result.gpus:
        yield f"from another architecture: it ran with no GPU, and {needed}"
    for gpu in dict.fromkeys(result.gpus):
        try:
            accepted = architecture.accepts(gpu.capability)
        except InvalidVersion:
            accepted = False
        if not accepted:
            yield f"from another architecture: it ran on {gpu.name} ({gpu.capability}), and {needed}"
