"""One environment's figures for the whole workload, as the table and the chart show them."""

from statistics import median
from typing import NamedTuple

from attn_qa.compare.records import Comparison, Ratio, Replay
from attn_qa.compare.verdict import time_ratio


class Summary(NamedTuple):
    environment: str
    kernels: list[str]
    share: float  # Of the recorded calls, those that it serves. All that follows is of those alone.
    error: float | None
    seconds: float
    ratio: Ratio | None
    peak_bytes: int
    first_seconds: float  # Importing the library, and what first calls took beyond their later time.
    typical_first_seconds: float


def summaries(comparison: Comparison) -> list[Summary]:
    """Of those that serve any call."""
    return [_summary(comparison, replay) for replay in comparison.replays if replay.served]


def _summary(comparison: Comparison, replay: Replay) -> Summary:
    workload, served = comparison.workload, replay.served
    firsts = [max(0, each.first_seconds - median(each.seconds)) for each in served.values()]
    return Summary(
        replay.environment,
        sorted({each.kernel for each in served.values() if each.kernel}),
        sum(workload.sample[place].calls for place in served) / workload.calls,
        max((error for each in served.values() for error in each.errors.values()), default=None),
        sum(workload.sample[place].weight * median(each.seconds) for place, each in served.items()),
        time_ratio(workload, replay, comparison.baseline),
        max(each.peak_bytes for each in served.values()),
        replay.import_seconds + sum(firsts),
        median(firsts),
    )


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_three_digits(seconds / size)} {unit}"


def mebibytes(count: float) -> str:
    return f"{_three_digits(count / 2**20)} MiB"


def percent(share: float) -> str:
    """Never 100% unless it is all."""
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
