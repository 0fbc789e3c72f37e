"""Check the optional tensors of `attention`, and put them in the form that `Operands` describes."""

from __future__ import annotations

import torch
from torch import Tensor

from attn.spec.operands import Operands
from attn.spec.options import Options
from attn.spec.sides import as_int32


def check_optional(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """Shapes and dtypes alone, so that torch.compile can trace it."""
    q, k, v, _, table, sinks, slopes, mask = operands
    for name, x in operands.optional().items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} and q is on {q.device}; they must share a device")
    if table is not None:
        table = _table(table, operands, options)
    if sinks is not None:
        _check_floating("sinks", sinks)
        if sinks.shape != (q.shape[-2],):
            raise ValueError(
                f"sinks must have shape ({q.shape[-2]},), one for each head of q, got {_shape(sinks)}"
            )
    if slopes is not None:
        slopes = _slopes(slopes, q)
    if mask is not None:
        mask = _mask(mask, q, operands.room())
        options = options._replace(mask_grad=mask.requires_grad and torch.is_grad_enabled())
    return Operands(q, k, v, None, table, sinks, slopes, mask), options


def check_slopes_batch(slopes: Tensor | None, batch: int) -> None:
    """Apart from the rest, since packed input gets its batch from its lengths."""
    if slopes is not None and slopes.dim() == 2 and slopes.shape[0] != batch:
        raise ValueError(f"alibi_slopes has {slopes.shape[0]} rows, but the batch has {batch} sequences")


def _table(table: Tensor, operands: Operands, options: Options) -> Tensor:
    q = operands.q
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"block_table must hold int32 or int64, got {table.dtype}")
    if table.dim() != 2 or (q.dim() == 4 and table.shape[0] != q.shape[0]):
        raise ValueError(
            f"block_table must be (batch, pages), with a row for each sequence, got {_shape(table)}"
        )
    if operands.needs_grad():
        raise ValueError("block_table has no backward; call under torch.no_grad(), or detach the inputs")
    if options.dropout_p:
        raise ValueError("block_table is for inference, and takes no dropout_p")
    return as_int32(table)


def _slopes(slopes: Tensor, q: Tensor) -> Tensor:
    _check_floating("alibi_slopes", slopes)
    if slopes.dim() not in (1, 2) or slopes.shape[-1] != q.shape[-2]:
        raise ValueError(
            f"alibi_slopes must be (heads,) or (batch, heads), with {q.shape[-2]} heads, got {_shape(slopes)}"
        )
    if q.dim() == 4:
        check_slopes_batch(slopes, q.shape[0])
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient; detach it, or pass a learned bias as attn_mask")
    return slopes.to(torch.float64 if q.dtype == torch.float64 else torch.float32).contiguous()


def _mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    if q.dim() == 3:
        raise ValueError("attn_mask needs a dense qkv_format, not 'thd'")
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(f"attn_mask must be bool, float32 or q's {q.dtype}, got {mask.dtype}")
    full = (q.shape[0], q.shape[2], q.shape[1], keys)
    whole = mask[(None,) * (4 - mask.dim())]
    if whole.dim() > 4 or any(n != wanted and n != 1 for n, wanted in zip(whole.shape, full, strict=True)):
        raise ValueError(f"attn_mask must broadcast to (batch, heads, q, kv) = {full}, got {_shape(mask)}")
    return whole


def _check_floating(name: str, x: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"{name} must hold floating-point numbers, got {x.dtype}")


def _shape(x: Tensor) -> str:
    return f"shape {tuple(x.shape)}"
