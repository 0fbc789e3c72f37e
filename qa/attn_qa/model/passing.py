"""The rules that a run must meet to pass. The runner and the gate both apply them.

Each function gives the reasons that its rule is not met. Those that take several results judge a suite's
shards together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from packaging.version import InvalidVersion

from attn_qa.model.architecture import Architecture
from attn_qa.model.kernel import GENERATIONS, PYTORCH_ONLY
from attn_qa.model.matrix import Matrix
from attn_qa.model.result import KernelCalls, Part, Result
from attn_qa.model.skips import is_allowed
from attn_qa.model.suite import Suite


def some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def forbidden_skips(
    suite: Suite, counts: Mapping[str, int], tests: Mapping[str, Iterable[str]] | None = None
) -> Iterator[str]:
    """Both mappings are by reason."""
    for reason, count in counts.items():
        if not is_allowed(reason, suite.allowed_skips):
            named = f": {some(tests[reason])}" if tests else ""
            yield f"{count} left out for a reason not in allowed_skips, {reason!r}{named}"


def faults(matrix: Matrix, suite: Suite, result: Result, also_ran: Iterable[str] = ()) -> Iterator[str]:
    """What no other run or shard can make up for. `also_ran` has the kernels whose calls did not count."""
    if result.flaky and "flaky" not in matrix.permitted_concessions(suite):
        yield (
            f"{len(result.flaky)} flaky, having failed before they passed, "
            f"and `concessions` does not permit flaky: {some(result.flaky)}"
        )
    for kernel, verification in result.verification.items():
        if verification.wrong:
            yield f"{kernel.upper()} was wrong in {verification.wrong} of the calls that were checked"
    ran = {entry.kernel for entry in result.kernel_calls}.union(also_ran)
    if suite.launches_nothing and (launched := ran - PYTORCH_ONLY):
        yield f"the matrix says launches_nothing, but {some(launched)} ran"
    generation = matrix.generation(suite)
    for other in sorted(ran.intersection(GENERATIONS.values()) - {generation, *suite.witness}):
        yield f"{other.upper()} ran in a suite of generation {generation}, whose `witness` does not name it"


def floors(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    passed = sum(result.counts.passed for result in results)
    if passed < suite.min_passed:
        yield f"{passed} passed, but min_passed is {suite.min_passed}"
    for kernel in matrix.witnessed_kernels(suite)[:1]:
        calling = sum(result.tests_calling(kernel) for result in results)
        if suite.min_calling > max(calling, 1):  # `unwitnessed` has more to say of a floor of 1.
            others = some(test for result in results for test in result.not_calling)
            yield (
                f"{calling} of {passed} passing tests called {kernel.upper()}, "
                f"but min_calling is {suite.min_calling}" + (f"; these did not: {others}" if others else "")
            )


def unwitnessed(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    """Each kernel must have run in each direction, and the suite's own in every rank."""
    calls = [entry for result in results for entry in result.kernel_calls if entry.calls]
    worlds = {size for result in results for size in result.world_sizes}
    for number, kernel in enumerate(matrix.witnessed_kernels(suite)):
        own = [entry for entry in calls if entry.kernel == kernel]
        if not own:
            yield never_ran(kernel, results)
        elif missing := _missing_directions(suite.directions, own):
            yield f"{kernel.upper()} was not witnessed {missing}"
        elif number == 0:
            sizes = worlds | {entry.world_size for entry in own if entry.world_size}
            if suite.context_parallel and max(sizes, default=1) < 2:
                yield f"the matrix says context_parallel, but {kernel.upper()} never ran in two or more ranks"
            yield from silent_ranks(kernel, suite.directions, own, sizes)


def never_ran(kernel: str, results: Sequence[Result]) -> str:
    name = kernel.upper()
    reason = f"no {name} test ran: {name} was not witnessed in any passing test's call on real tensors"
    if others := {entry.kernel.upper() for result in results for entry in result.kernel_calls}:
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


def whole_suite(matrix: Matrix, suite: Suite, results: Sequence[Result]) -> Iterator[str]:
    """`results` is a passing result of each shard, or the one of a suite with none."""
    yield from floors(matrix, suite, results)
    yield from unwitnessed(matrix, suite, results)
    if suite.shards > 1:
        yield from _incomplete_shards(results)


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
