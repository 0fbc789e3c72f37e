"""How attn compares with the direct calls. Each figure compares times from one run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import geometric_mean, median

from attn.bench.records import AUTOMATIC, BUNDLED_FLASH, Case, Results


def fastest_direct(case: Case) -> str | None:
    return min(case.direct_times, key=case.direct_times.__getitem__, default=None)


def time(case: Case, rival: str | None) -> float | None:
    """attn's, over the rival's."""
    times = case.times
    if AUTOMATIC not in times or rival not in times:
        return None
    return times[AUTOMATIC] / times[rival] if case.loop else case.ratio(AUTOMATIC, rival)


def speed(case: Case, rival: str | None) -> float | None:
    times = case.times
    return case.ratio(rival, AUTOMATIC) if AUTOMATIC in times and rival in times else None


def counterpart(case: Case) -> str | None:
    """The direct call of the backend that attn chose. cuDNN has none for some shapes: then the fastest."""
    return case.chosen if case.chosen in case.times else fastest_direct(case)


def memory(case: Case) -> float | None:
    peaks = {name: outcome.peak_bytes for name, outcome in case.outcomes.items() if outcome.peak_bytes}
    rival = counterpart(case)
    return peaks[AUTOMATIC] / peaks[rival] if AUTOMATIC in peaks and rival in peaks else None


def totals(cases: list[Case], names: Iterable[str]) -> Iterator[tuple[str, str, str, str]]:
    """For each contender: its share of the recorded calls, their time, and that over attn's for the same."""
    recorded = [case for case in cases if case.weight]
    for name in names:
        if served := [case for case in recorded if name in case.times]:
            share = sum(case.calls for case in served) / sum(case.calls for case in recorded)
            milliseconds = sum(case.weight * case.times[name] for case in served) / 1000
            ratio = _weighted([(case, name) for case in served])
            yield name, f"{share:.1%}", f"{milliseconds:,.1f}", "-" if ratio is None else f"{ratio:.3f}"


def _weighted(rivals: Iterable[tuple[Case, str | None]]) -> float | None:
    """The time that each case's rival takes for all its calls, over attn's."""
    pairs = [
        (case.weight * case.times[AUTOMATIC], ratio) for case, name in rivals if (ratio := speed(case, name))
    ]
    return sum(time * ratio for time, ratio in pairs) / sum(time for time, _ in pairs) if pairs else None


def figures(run: Results) -> Iterator[tuple[str, str]]:
    """What was measured, and the result."""
    if best := _weighted((case, fastest_direct(case)) for case in run.cases if case.weight):
        yield "Time of the workload, over the fastest direct call for each shape", f"{1 / best:.3f}"
    for case in (case for case in run.cases if case.loop):
        if (ratio := time(case, rival := fastest_direct(case))) is not None:
            yield f"Time of {case.shape}, over the fastest direct call", f"{ratio:.3f} ({rival})"
        peak = case.outcomes[AUTOMATIC].peak_bytes if AUTOMATIC in case.outcomes else None
        if case.cache_bytes and peak:
            yield f"Memory that {case.shape} adds, over the cache", f"{peak / case.cache_bytes:.2%}"
    shapes = [case for case in run.cases if case.is_large]
    if slowest := _largest((time(case, fastest_direct(case)), case.name) for case in shapes):
        yield "Time of the worst large shape, over the fastest direct call", slowest
    if speeds := [ratio for case in shapes if case.training and (ratio := speed(case, BUNDLED_FLASH))]:
        yield "Speed in training, over PyTorch's flash (geometric mean)", f"{geometric_mean(speeds):.3f}"
    if largest := _largest((memory(case), case.name) for case in shapes):
        yield "Largest peak memory, over the direct call", largest
    for case in (case for case in run.cases if case.on_host):
        if AUTOMATIC in case.times and (rival := counterpart(case)) is not None:
            added = median(ours - theirs for ours, theirs in case.pairs(AUTOMATIC, rival))
            yield f"Host time added: {case.name}", f"{added:.1f} µs ({case.chosen}, against {rival} directly)"
    if (imports := run.imports) is not None:
        seconds = imports.attn + imports.attention
        yield (
            "Importing attn.attention, over torch",
            f"{seconds / imports.torch:.1%} ({1000 * seconds:.1f} ms)",
        )


def _largest(values: Iterable[tuple[float | None, str]]) -> str | None:
    known = [(value, where) for value, where in values if value is not None]
    return "{:.3f} ({})".format(*max(known)) if known else None
