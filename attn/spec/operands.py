"""The tensors of a call, and their checks. Written so that torch.compile can trace them."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.spec.options import check_choice

FORMATS = ("bshd", "sbhd", "bhsd", "thd")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Metadata: TypeAlias = tuple[torch.Size, torch.dtype, torch.device]


class Operands(NamedTuple):
    """q, k and v as (batch, length, heads, dim) or (tokens, heads, dim), and then the optional tensors.

    An optional tensor is a feature under its field's name. It becomes an argument of the operators, and
    reaches a backend that lists it as a keyword. Add new ones at the end, with None for a default.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    used_kv: Tensor | None = None  # int32 (batch,): a dense cache's live keys in each row. Forward only.
    block_table: Tensor | None = None  # int32 (batch, pages), with `used_kv`. k and v then hold pages.
    sinks: Tensor | None = None  # (heads,). It reaches no backend: see `attn.execution.sinks`.
    alibi_slopes: Tensor | None = None  # (heads,) or (batch, heads), in the LSE's dtype
    attn_mask: Tensor | None = None  # (batch, heads, q, kv), any of which may be 1. Never with lengths.

    # Methods, since torch.compile in 2.9 cannot trace a named tuple's properties.

    def optional(self) -> dict[str, Tensor]:
        """Those that were given."""
        return {name: x for place, name in _OPTIONAL if (x := self[place]) is not None}

    def needs_grad(self) -> bool:
        wanted = self.q.requires_grad or self.k.requires_grad or self.v.requires_grad
        if self.sinks is not None or self.attn_mask is not None:
            wanted = wanted or any(x is not None and x.requires_grad for x in (self.sinks, self.attn_mask))
        return wanted and torch.is_grad_enabled()

    def room(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[-3] * (1 if self.block_table is None else self.block_table.shape[1])

    def metadata(self) -> tuple[Metadata, Metadata, Metadata]:
        q, k, v = self.q, self.k, self.v
        return (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)


_OPTIONAL = tuple(enumerate(Operands._fields))[3:]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """With -inf for every hidden key. A dtype's lowest number, even with a bias added, means that too."""
    if mask.dtype == torch.bool:
        return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)
    return torch.threshold(mask, torch.finfo(mask.dtype).min / 2, -math.inf).to(dtype)


def cut_mask(mask: Tensor, *cuts: slice) -> Tensor:
    """Slice its leading axes, but for those that are broadcast."""
    return mask[tuple(slice(None) if size == 1 else cut for size, cut in zip(mask.shape, cuts, strict=False))]


def check_ranks(q: Tensor, k: Tensor, v: Tensor, qkv_format: str, paged: bool = False) -> None:
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    plain = tensors and not (q.is_nested or k.is_nested or v.is_nested)
    if plain and not paged and qkv_format in FORMATS and q.ndim == k.ndim == v.ndim == len(qkv_format):
        return
    check_choice("qkv_format", qkv_format, FORMATS)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise TypeError(
                f"{name} is a nested tensor; pass its values() with qkv_format='thd', "
                "and its offsets() as cu_seqlens_q or cu_seqlens_kv"
            )
        if paged and name != "q":
            if x.dim() != 4:
                raise ValueError(
                    f"with block_table, {name} must be (pages, page size, heads, dim), got {tuple(x.shape)}"
                )
        elif x.dim() != len(qkv_format):
            raise ValueError(
                f"qkv_format={qkv_format!r} needs {len(qkv_format)} dimensions, "
                f"but {name} has shape {tuple(x.shape)}"
            )


def check_agreement(metadata: tuple[Metadata, Metadata, Metadata], paged: bool = False) -> None:
    (q, dtype, device), (k, *_), (v, *_) = metadata
    for name, (_, its_dtype, _) in zip("qkv", metadata, strict=True):
        if its_dtype.is_floating_point and its_dtype.itemsize == 1:
            raise TypeError(f"{name} is {its_dtype}, and attn has no FP8; convert it to float16 or bfloat16")
    if dtype not in _DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, got {dtype}")
    for name, (_, its_dtype, its_device) in (("k", metadata[1]), ("v", metadata[2])):
        if its_dtype != dtype:
            raise TypeError(f"{name} is {its_dtype} and q is {dtype}; they must have one dtype")
        if its_device != device:
            raise ValueError(f"{name} is on {its_device} and q is on {device}; they must share a device")
    if paged and (k[0] != v[0] or k[0] == 0 or k[1] == 0):
        raise ValueError(f"k and v must hold the same pages, and some, got {tuple(k)} and {tuple(v)}")
    if len(q) == 4 and not paged and not q[0] == k[0] == v[0]:
        raise ValueError(f"q, k and v must have one batch size, got {q[0]}, {k[0]} and {v[0]}")
    if k[-3] != v[-3]:
        raise ValueError(f"k and v must have one length, got {k[-3]} and {v[-3]}")
    if k[-2] != v[-2]:
        raise ValueError(f"k and v must have one number of heads, got {k[-2]} and {v[-2]}")
    if q[-2] == 0 or k[-2] == 0 or q[-2] % k[-2] != 0:
        raise ValueError(f"the heads of q ({q[-2]}) must be a positive multiple of the heads of k ({k[-2]})")
    if q[-1] != k[-1]:
        raise ValueError(f"q and k must have one head dimension, got {q[-1]} and {k[-1]}")
    if q[-1] == 0 or v[-1] == 0:
        raise ValueError(f"head dimensions must be positive, got {q[-1]} for q and {v[-1]} for v")
