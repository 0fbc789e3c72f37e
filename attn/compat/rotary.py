"""Rotary embedding of the first dimensions of each head, as `flash_attn_with_kvcache` applies it."""

from __future__ import annotations

import torch
from torch import Tensor


def checked_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        raise TypeError("rotary_cos and rotary_sin must both be tensors")
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin must be (positions, at most {q.shape[-1] // 2}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if cos.device != q.device or sin.device != q.device:
        raise ValueError(f"rotary_cos and rotary_sin must be on {q.device}, as q is")
    return cos, sin


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x` is (batch, length, heads, dim), and `positions` is (batch, length or 1)."""
    half, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    a, b, rotated = x[..., first], x[..., second], x.clone()
    rotated[..., first], rotated[..., second] = a * cos - b * sin, a * sin + b * cos
    return rotated
