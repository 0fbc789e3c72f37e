"""The figures that attn is held to. Each compares times from one run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

from attn.bench.records import AUTOMATIC, BUNDLED_FLASH, TORCH_DEFAULT, Case, Results

LEAST_SPEED, LEAST_OVER_BEST, LEAST_OVER_FLASH = 0.98, 1.05, 1.7
MOST_ADDED_MICROSECONDS, MOST_MEMORY, MOST_IMPORT = 10, 1.02, 0.05


class Figure(NamedTuple):
    measure: str
    target: str
    value: str
    met: bool | None  # None when it was not measured


def fastest_direct(case: Case) -> str | None:
    return min(case.direct_times, key=case.direct_times.__getitem__, default=None)


def speed(case: Case, rival: str | None) -> float | None:
    times = case.times
    return case.ratio(rival, AUTOMATIC) if AUTOMATIC in times and rival in times else None


def counterpart(case: Case) -> str | None:
    """The direct call of the backend that attn chose. cuDNN has none for some shapes: then the fastest."""
    return case.chosen if case.chosen in case.times else fastest_direct(case)


def added_microseconds(case: Case) -> float | None:
    times, rival = case.times, counterpart(case)
    if AUTOMATIC not in times or rival not in times:
        return None
    return median(ours - theirs for ours, theirs in case.pairs(AUTOMATIC, rival))


def memory(case: Case) -> float | None:
    peaks = {name: outcome.peak_bytes for name, outcome in case.outcomes.items() if outcome.peak_bytes}
    rival = counterpart(case)
    return peaks[AUTOMATIC] / peaks[rival] if AUTOMATIC in peaks and rival in peaks else None


def rivals(case: Case) -> list[str]:
    """The direct calls against which attn misses a target."""
    if case.small:
        return []
    if case.on_host:
        missed = [counterpart(case)] * ((added_microseconds(case) or 0) > MOST_ADDED_MICROSECONDS)
    else:
        missed = [fastest_direct(case)] * ((speed(case, fastest_direct(case)) or 1) < LEAST_SPEED)
        missed += [counterpart(case)] * ((memory(case) or 1) > MOST_MEMORY)
    return [name for name in dict.fromkeys(missed) if name]


def figures(run: Results) -> Iterator[Figure]:
    shapes = [case for case in run.cases if case.is_large]
    training = [case for case in shapes if case.training]
    slowest = _extreme(((speed(case, fastest_direct(case)), case.name) for case in shapes), -1)
    yield _at_least("Slowest shape, against the fastest direct call", slowest, LEAST_SPEED)
    names = {name for case in training for name in case.direct_times} - {TORCH_DEFAULT}
    best = _extreme((_mean_speed(training, name) for name in names), -1)
    yield _at_least("Training, geometric mean against the best single backend", best, LEAST_OVER_BEST)
    flash = _mean_speed(training, BUNDLED_FLASH)
    yield _at_least("The same against PyTorch's bundled flash", flash, LEAST_OVER_FLASH)
    for case in (case for case in run.cases if case.on_host):
        added = (added_microseconds(case), f"{case.chosen}, against {counterpart(case)} directly")
        yield _at_most(f"Host time added: {case.name}", added, MOST_ADDED_MICROSECONDS, "{:.1f} µs")
    largest = _extreme(((memory(case), case.name) for case in shapes), 1)
    yield _at_most("Largest peak memory, against the direct call", largest, MOST_MEMORY, "{:.3f}")
    if (imports := run.imports) is not None:
        for measure, seconds in (
            ("import attn, over import torch", imports.attn),
            ("The same with attn.attention loaded", imports.attn + imports.attention),
        ):
            yield _at_most(
                measure, (seconds / imports.torch, f"{1000 * seconds:.1f} ms"), MOST_IMPORT, "{:.1%}"
            )


def _mean_speed(cases: list[Case], rival: str) -> tuple[float | None, str]:
    speeds = [ratio for case in cases if (ratio := speed(case, rival)) is not None]
    return geometric_mean(speeds) if speeds else None, f"{rival}, {len(speeds)} of {len(cases)} shapes"


def _extreme(values: Iterable[tuple[float | None, str]], sign: int) -> tuple[float | None, str]:
    known = [(value, where) for value, where in values if value is not None]
    return max(known, key=lambda each: sign * each[0]) if known else (None, "")


def _at_least(measure: str, found: tuple[float | None, str], target: float) -> Figure:
    value, where = found
    if value is None:
        return Figure(measure, f"at least {target}", "not measured", None)
    return Figure(measure, f"at least {target}", f"{value:.3f} ({where})", value >= target)


def _at_most(measure: str, found: tuple[float | None, str], target: float, form: str) -> Figure:
    value, where = found
    if value is None:
        return Figure(measure, f"at most {form.format(target)}", "not measured", None)
    return Figure(
        measure, f"at most {form.format(target)}", f"{form.format(value)} ({where})", value <= target
    )
