"""PyTorch's flash kernel for a CPU, made to show NaN.

It gives zeros and an LSE of 0 to a query whose scores are all -inf, or all NaN over a few keys. In 16 bits,
a score of +inf may leave the output finite, and the LSE alone infinite.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attn import torch_private
from attn.backends.pytorch.bias import blind_rows

_FEW_ROWS = 64  # for which Python is quicker than PyTorch's operators


def forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Takes (batch, heads, length, dim). Rows that `bias` leaves blind keep their LSE of 0."""
    out, lse = torch_private.cpu_flash_forward(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    if _is_ordinary(lse):
        return out, lse
    lost, doubtful = ~lse.isfinite(), (lse == 0) & (out == 0).all(-1)
    if bias is not None:
        doubtful &= ~blind_rows(bias)
    if doubtful.any():  # Those may be the true results. Then the weights add up to 1.
        ones = torch.ones_like(v, memory_format=torch.contiguous_format)
        sums, _ = torch_private.cpu_flash_forward(q, k, ones, 0.0, causal, attn_mask=bias, scale=scale)
        lost |= sums[..., 0] == 0
    return out.masked_fill_(lost[..., None], math.nan), lse.masked_fill_(lost, math.nan)


def _is_ordinary(lse: Tensor) -> bool:
    """True only if every entry is finite, and none is 0."""
    if lse.numel() > _FEW_ROWS:
        return not (lse / lse).sum().isnan()
    product = 1.0
    for heads in lse.tolist():
        for rows in heads:
            product *= math.prod(rows)
    return 0 < abs(product) < math.inf
