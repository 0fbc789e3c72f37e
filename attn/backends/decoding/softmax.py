"""The steps of a running softmax, for the kernel that attends and the one that joins its parts."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def step(before, weight, scores):  # type: ignore[no-untyped-def]
    """Each row's new peak and sum of weights, the factor for its earlier sums, and the scores' weights."""
    peak = tl.maximum(before, tl.max(scores, 1))
    base = tl.where(peak == -float("inf"), 0.0, peak)
    kept, weights = tl.exp(before - base), tl.exp(scores - base[:, None])
    return peak, weight * kept + tl.sum(weights, 1), kept, weights


@triton.jit
def store(  # type: ignore[no-untyped-def]
    out, out_rows, lse, lse_rows, is_row, total, weight, peak, DIM: tl.constexpr, WIDTH: tl.constexpr
):
    weight = tl.where(weight == 0, 1.0, weight)  # no key was seen, and the peak is -inf
    column = tl.arange(0, WIDTH)[None, :]
    is_element = is_row[:, None] & (column < DIM)
    tl.store(out + out_rows[:, None] * DIM + column, total * (1 / weight)[:, None], is_element)
    if lse is not None:
        tl.store(lse + lse_rows, peak + tl.log(weight), is_row)


@triton.jit
def tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 it takes the series, since the difference would lose digits."""
    series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
