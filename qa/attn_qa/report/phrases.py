"""How versions, tiers, hardware and counts are worded, the same on every page."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from attn_qa.matrix import Architecture, Matrix, Suite, Trigger
from attn_qa.model.result import Result
from attn_qa.report.page import Bad, Code, Line
from attn_qa.report.text import clip

SHOWN_CHARACTERS = 300  # Of a name or a reason in a table.
_SHOWN_REASONS = 10

# Those that decide which kernel runs. A lock has dozens more.
_SHOWN_PACKAGES = (
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "nvidia-cutlass-dsl",
    "quack-kernels",
    "nvidia-cudnn-frontend",
    "torch",
)


T = TypeVar("T")


def first_of(items: Iterable[T], limit: int) -> list[T | str]:
    listed: list[T | str] = [*items]
    return listed if len(listed) <= limit else [*listed[:limit], f"and {len(listed) - limit} more"]


def by_reason(counts: Mapping[str, int], lead: str = "") -> list[Line]:
    """The commonest first."""
    lines = [
        (f"{lead}{count} x ", Code(clip(reason, SHOWN_CHARACTERS)))
        for reason, count in Counter(counts).most_common()
    ]
    return [*first_of(lines, _SHOWN_REASONS)]


def suite(name: str, variant: str | None, shard: str | None = None) -> list[Line]:
    return [Code(name), *filter(None, [variant, shard and f"shard {shard}"])]


def versions(installed: Mapping[str, str]) -> list[str]:
    return [f"{name} {installed[name]}" for name in _SHOWN_PACKAGES if name in installed]


def tiers(when: Iterable[Trigger]) -> str:
    return ", ".join(trigger.replace("_", " ") for trigger in when)


def when(matrix: Matrix, record: Suite) -> str:
    triggers = matrix.when(record)
    if not record.paths:
        return tiers(triggers)
    others = dict.fromkeys("label" if each == "pull_request" else each for each in triggers)
    return f"change to its paths, {tiers(others)}"


def architecture(record: Architecture) -> Line:
    if record.capability is None:
        return record.name
    if words := record.gpus_in_words:
        return f"{record.name} ({words})"
    return f"{record.name} ", Code(record.capability)


def runner(record: Architecture) -> str:
    return ", ".join(filter(None, [record.group and f"group {record.group}", *record.labels]))


def hardware(result: Result) -> list[Line]:
    kinds = Counter(f"{gpu.name} ({gpu.capability})" for gpu in result.gpus)
    lines: list[Line] = [f"{count} x {kind}" for kind, count in kinds.items()]
    if lines and result.driver:
        lines.append(f"driver {result.driver}")
    return lines or ["no GPU"]


def stack(result: Result) -> list[Line]:
    lines: list[Line] = []
    for environment in result.environments:
        found = [*versions(environment.versions), f"Python {environment.python}"]
        lines += [f"{environment.name}: {', '.join(found)}"] if len(result.environments) > 1 else found
    return lines


def counts(result: Result) -> str:
    outcomes = result.counts.model_dump(exclude={"collected"})
    return ", ".join(f"{count} {name}" for name, count in outcomes.items() if count or name == "passed")


def kernel_calls(result: Result) -> list[Line]:
    seen = dict.fromkeys((entry.kernel, entry.direction) for entry in result.kernel_calls if entry.calls)
    lines: list[Line] = [f"{kernel} {way}: {result.calls(kernel, way)}" for kernel, way in seen]
    if sizes := sorted({entry.world_size for entry in result.kernel_calls if entry.world_size}):
        lines.append(f"ranks: {', '.join(map(str, sizes))}")
    return lines or ["launches nothing" if result.launches_nothing else "none"]


def calling(matrix: Matrix, record: Suite, result: Result) -> list[str]:
    """Of the passing tests. Empty for a suite with no kernel of its own."""
    return [
        f"{result.tests_calling(kernel)} of {result.counts.passed} called {kernel.upper()}"
        for kernel in matrix.witnessed_kernels(record)[:1]
    ]


def verification(result: Result) -> list[Line]:
    lines: list[Line] = []
    for kernel, found in result.verification.items():
        wrong = f"{found.wrong} wrong"
        rest = f", {found.repeats} repeats, {sum(found.unverified.values())} unverified"
        in_part = f"{found.in_part} in part, " if found.in_part else ""
        lines.append(
            (f"{kernel}: {found.verified} verified, {in_part}", Bad(wrong) if found.wrong else wrong, rest)
        )
        lines += by_reason(found.unverified, "unverified: ")
    return lines


def concessions(result: Result) -> list[Line]:
    lines = [(f"{each.kind}: ", Code(clip(each.detail, SHOWN_CHARACTERS))) for each in result.concessions]
    return [*first_of(lines, _SHOWN_REASONS)]
