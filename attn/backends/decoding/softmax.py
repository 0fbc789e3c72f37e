"""The steps of a running softmax, for the kernel that attends and the one that joins its parts."""

from __future__ import annotations

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def step(before, weight, scores, unit):  # type: ignore[no-untyped-def]
    """Each row's new peak and sum of weights, the factor for its earlier sums, and the scores' weights.

    The scores and peaks are multiples of `unit`, which is positive.
    """
    peak = tl.maximum(before, tl.max(scores, 1))
    base, factor = tl.where(peak == -float("inf"), 0.0, peak), unit * _LOG2_E
    kept, weights = tl.exp2((before - base) * factor), tl.exp2((scores - base[:, None]) * factor)
    return peak, weight * kept + tl.sum(weights, 1), kept, weights


@triton.jit
def finish(total, weight, peak):  # type: ignore[no-untyped-def]
    """Each row's output and LSE."""
    weight = tl.where(weight == 0, 1.0, weight)  # no key was seen, and the peak is -inf
    return total * (1 / weight)[:, None], peak + tl.log(weight)


@triton.jit
def tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 it takes the series, since the difference would lose digits."""
    series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
