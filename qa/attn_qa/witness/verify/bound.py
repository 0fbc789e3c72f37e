"""How far a right kernel may be from float64: twice plain attention's error, plus a floor.

Every answer is a weighted sum of rows. On a single row plain attention can be exact by luck, so the floor
is what rounding the weights and the result can cost. docs/reference/verify-method.md derives it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_ACCUMULATOR_STEPS = 16  # for the order of summation, and the fast exponential
_TERMS_PER_ADDITION = 16  # tensor cores truncate their accumulator once for so many terms
INDEPENDENT_MARGIN = 1.5  # times the largest rounding errors, so 3.5 standard deviations of typical ones
_FP8_ROUNDOFF = 2.0**-4
_FP8_UNDERFLOW = 2.0**-18  # of a row's largest weight, which is scaled to 2**8
_FP8_ACCUMULATOR_STEP = 2.0**-13
_FP8_TERMS_PER_ADDITION = 32
_FP8_MOST_TERMS = 4096  # a kernel that adds up more in that accumulator loses whole keys


class Precision:
    def __init__(self, dtype: torch.dtype) -> None:
        """Of a kernel whose queries have this dtype. For FP8, plain attention and the result are bfloat16."""
        self.is_fp8 = dtype.itemsize == 1
        dtype = torch.bfloat16 if self.is_fp8 else dtype
        info = torch.finfo(dtype)
        self.dtype = dtype
        self.largest = info.max
        self.roundoff = info.eps / 2
        self.weight_roundoff = _FP8_ROUNDOFF if self.is_fp8 else self.roundoff
        # float16 has subnormal numbers. Kernels flush those of the wider exponents to zero.
        self.underflow = info.tiny * (self.roundoff if dtype == torch.float16 else 1)
        self.accumulator_step = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        self.accumulator_error = _ACCUMULATOR_STEPS * self.accumulator_step
        self.product_error = (
            _ACCUMULATOR_STEPS * _FP8_ACCUMULATOR_STEP if self.is_fp8 else self.accumulator_error
        )

    def round(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).double()

    def rounding_error(self, magnitude: Tensor, underflow_scale: float = 1.0) -> Tensor:
        return (magnitude * self.roundoff).clamp(min=self.underflow * underflow_scale).minimum(magnitude)

    def weight_error(self, weights: Tensor, largest: Tensor) -> Tensor:
        """What rounding can do to the weights that multiply the values. `largest` is each row's."""
        if not self.is_fp8:
            return self.rounding_error(weights)
        return (weights * _FP8_ROUNDOFF).maximum(largest * _FP8_UNDERFLOW).minimum(weights)

    def summation_error(self, count: Tensor) -> Tensor:
        """Relative, of a sum of so many terms."""
        if self.is_fp8:
            return _FP8_ACCUMULATOR_STEP / _FP8_TERMS_PER_ADDITION * count.clamp(max=_FP8_MOST_TERMS).double()
        return float(self.accumulator_step) / _TERMS_PER_ADDITION * count.double()


class Expected(NamedTuple):
    """For some rows of one answer."""

    exact: Tensor  # (pairs, rows, dim)
    bound: Tensor  # (pairs, rows), on the Euclidean distance from `exact`
    overflows: Tensor | None = None  # the dtype cannot hold this row, or a step on the way to it
    spread: Tensor | None = None  # of the output: the root of the summed squares of its terms


def with_roundings(floor: Expected, roundings: int) -> Expected:
    """Those of a running sum add up like a random walk."""
    return floor._replace(bound=floor.bound * (2 + roundings / 4) ** 0.5) if roundings > 1 else floor


class Weights(NamedTuple):
    exact: Tensor
    plain: Tensor  # with every step rounded to the dtype
    error: Tensor  # the most that a right kernel's can be off
    plain_error: Tensor  # what rounding its score to the dtype can do to each weight

    def transposed(self) -> Weights:
        return Weights(*(x.mT for x in self))


class WeightedSum:
    """`weights @ terms`, added up block by block."""

    def __init__(self, precision: Precision, like: Tensor, dim: int) -> None:
        """`like` has an element for each row."""
        self._precision = precision
        self._sums = like.new_zeros(3, *like.shape, dim)
        self._variance, self._largest_plain_error = like.new_zeros(2, *like.shape)

    def add(self, weights: Weights, terms: Tensor) -> None:
        sizes = norm(terms)[:, None]
        for total, each in zip(self._sums, (weights.exact, weights.plain, weights.error), strict=True):
            total.baddbmm_(each, terms)
        self._variance += (weights.error * sizes).square_().sum(-1)
        self._largest_plain_error = self._largest_plain_error.maximum((weights.plain_error * sizes).amax(-1))

    def expected(self, count: Tensor, scale: float = 1.0, roundings: int = 1) -> Expected:
        """`count` is the number of terms."""
        precision = self._precision
        exact, plain, aligned = self._sums * scale
        plain_error = norm(precision.round(plain) - exact)
        # Equal weights round alike, so their errors need not cancel.
        of_weights = norm(aligned).maximum(INDEPENDENT_MARGIN * abs(scale) * self._variance.sqrt())
        relative = precision.roundoff + precision.summation_error(count)
        floor = of_weights + relative * norm(exact) + precision.underflow * exact.shape[-1] ** 0.5
        floor = with_roundings(Expected(exact, floor), roundings).bound
        floor += (
            precision.underflow * exact.shape[-1] ** 0.5 * (roundings - 1)
        )  # Each may lose its whole share.
        overflows = ~plain_error.isfinite() | (exact.abs().amax(-1) > precision.largest / 4)
        # Where one term decides a row, our plain attention may be lucky where another's is not.
        plain_error = plain_error.nan_to_num(0, 0).maximum(abs(scale) * self._largest_plain_error)
        return Expected(exact, 2 * plain_error + floor, overflows)


def norm(rows: Tensor) -> Tensor:
    result: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return result
