"""What a suite must show in order to be as good as the run that it comes from."""

import math
import re
from collections import Counter
from typing import Any

from attn_qa.adopt.seen.reports import Run
from attn_qa.masking import MASK
from attn_qa.model.kernel import BUILT_IN, GENERATIONS
from attn_qa.model.observed import KernelUse
from attn_qa.model.suite import ALWAYS, Suite

_FALLBACK = "math"
_SHORTEST_PIECE = 12
_SLOWER = 3  # A busy runner, or a cold cache of kernels.


def kernel_name(name: str) -> str:
    """The command line names a kernel of the user's own by its entry point."""
    return re.sub(r"\W+", "_", name).strip("_")[-64:].lstrip("_0123456789") if ":" in name else name


def requirements(run: Run) -> dict[str, Any]:
    seen, calls = run.seen, _counting(run)
    kernels = _kernels(run, calls)
    record: dict[str, Any] = {
        "witness": [kernel_name(name) for name in kernels if name != run.generation],
        "verify": seen.asked.verify,
        "allowed_unverified": list(dict.fromkeys(seen.asked.allowed_unverified)),
        "allowed_skips": list(dict.fromkeys(_lasting_part(reason, run) for reason in seen.skip_reasons)),
        "min_passed": seen.counts.passed,
    }
    if kernels:
        if all(_can_require(run, calls, name, "backward") for name in kernels):
            record["directions"] = ["forward", "backward"]
        forward, backward = (_tests(calls, kernels[0], direction) for direction in ("forward", "backward"))
        floors = {"min_calling": min(len(forward | backward), 2 * len(forward))}
        if backward:
            floors |= {"min_calling_forward": len(forward), "min_calling_backward": len(backward)}
        record |= {name: count for name, count in floors.items() if count > 1}
    if seen.capabilities and seen.ranks > 1:
        gpus = sum(gpu.capability in seen.capabilities for gpu in seen.gpus)
        record["gpus"] = min(seen.ranks, gpus) if gpus > 1 else None
        record["concessions"] = ["shared_gpu"] if seen.ranks > gpus else []
    if (timeout := 60 * math.ceil(_SLOWER * seen.seconds / 60)) > Suite.model_fields["timeout"].default:
        record["timeout"] = timeout
    if seen.scheduled or seen.capabilities or run.generation in ("fa3", "fa4"):
        record["when"] = ["nightly", "manual"] if seen.scheduled else list(ALWAYS)
    return record


def _counting(run: Run) -> list[KernelUse]:
    """A suite counts neither a kernel that was never installed, nor a reference on a CPU beside a GPU."""
    families = BUILT_IN | run.seen.asked.kernels
    others = [
        each
        for each in run.seen.kernels
        if each.kernel != run.generation and each.kernel in families
        if each.installed or not families[each.kernel].distributions
        if each.device != "cpu" or not run.seen.capabilities
    ]
    return [each for each in run.generation_calls if each.kernel == run.generation] + others


def _kernels(run: Run, calls: list[KernelUse]) -> list[str]:
    """The floors are on the first: its generation, one that was expected, or the one that most tests call."""
    expected = run.seen.asked.expected
    by_use = Counter({each.kernel: len(_tests(calls, each.kernel, "forward")) for each in calls})
    names = dict.fromkeys([run.generation, *expected, *(name for name, _ in by_use.most_common())])
    return [
        name
        for name in names
        if name in by_use and (name != _FALLBACK or name in expected)
        # A generation that runs must be named.
        if name in GENERATIONS.values() or _can_require(run, calls, name, "forward")
    ]


def _can_require(run: Run, calls: list[KernelUse], kernel: str, direction: str) -> bool:
    kinds = [kind for kind in run.report.kinds if (kind.kernel, kind.direction) == (kernel, direction)]
    if run.seen.asked.verify and not any(kind.counts and kind.verified for kind in kinds):
        return False
    return any(each.in_every_rank for each in calls if (each.kernel, each.direction) == (kernel, direction))


def _tests(calls: list[KernelUse], kernel: str, direction: str) -> set[str]:
    return {
        test for each in calls if (each.kernel, each.direction) == (kernel, direction) for test in each.tests
    }


def _lasting_part(reason: str, run: Run) -> str:
    """Its longest piece that the next run will repeat, unless that is a scrap which other skips hold too."""
    places = rf"(?<![\w/.])({re.escape(run.seen.repository)}(?![\w.-])|/tmp/[\w./-]*)"
    passing = rf"{re.escape(MASK)}| #[0-9a-f]{{4}}$|{places}|0x[0-9a-f]{{6,}}|[\x00-\x1f]"
    piece = max(re.sub(passing, "\n", reason).split("\n"), key=len).strip()
    return piece if len(piece) >= _SHORTEST_PIECE else max(re.split(r"[\x00-\x1f]", reason), key=len)
