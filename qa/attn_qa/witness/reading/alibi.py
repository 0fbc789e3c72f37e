"""The slopes of ALiBi, for kernels that choose them by the number of heads (Press et al., 2021)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


def usual_slopes(sequences: int, heads: int) -> Tensor:
    """Heads beyond a power of two take every other slope of the next power."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(1, power + 1), *(extra + 0.5 for extra in range(heads - power))]
    slopes = torch.tensor([2 ** (-8 * step / power) for step in steps], dtype=torch.float64, device="cpu")
    return slopes.expand(sequences, -1)
