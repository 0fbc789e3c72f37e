"""Combine blocks' results in float32: gradients by adding, outputs by their log-sum-exp."""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.backends import toolchain
from attn.errors import FallbackWarning
from attn.parallel.blocks import TOKENS, Selection
from attn.spec.call import lse_shape

# Up to this many parts wait, memory permitting, and are then folded in one pass. A float32 total is
# twice the size of a part and is both read and written, so passes cost more than the parts do.
DEPTH = 8


class Part(NamedTuple):
    where: Selection
    values: Tensor
    lse: Tensor | None


Folded: TypeAlias = tuple[Tensor, Tensor | None]


class Total:
    """A tensor of `shape`, made from parts that each cover some of its tokens. Other tokens are zero.

    Parts that other streams allocated need `release`, which is called after their last use.
    """

    def __init__(self, shape: Sequence[int], like: Tensor, release: Callable[[], None] | None = None) -> None:
        self._shape, self._like, self._release = shape, like, release
        self._wide = torch.promote_types(like.dtype, torch.float32)
        self._wide_bytes = math.prod(shape) * self._wide.itemsize
        self._folded: Folded | None = None
        self._parts: list[Part] = []
        self.nbytes = 0  # of all that it holds

    @property
    def spare_bytes(self) -> int:
        """What `fold` would free."""
        return self.nbytes - self._wide_bytes

    def add(self, where: Selection, values: Tensor, lse: Tensor | None = None) -> None:
        if len(self._parts) == DEPTH:
            self.fold()
        self._parts.append(Part(where, values, lse))
        self.nbytes += values.nbytes

    def fold(self) -> None:
        self._folded, self.nbytes = self._fold(self._wide), self._wide_bytes

    def sum(self) -> Tensor:
        return self._finish()[0]

    def merged(self) -> tuple[Tensor, Tensor]:
        out, lse = self._finish()
        return out, out.new_full(lse_shape(out), -math.inf, dtype=self._wide) if lse is None else lse

    def _finish(self) -> Folded:
        if not self._parts:
            total, lse = self._folded or (self._like.new_zeros(self._shape), None)
            self._folded = None
            return total.to(self._like.dtype), lse
        alone = self._folded is None and len(self._parts) == 1 and self._parts[0].where.is_whole
        if alone and self._release is None:
            return self._parts.pop()[1:]
        return self._fold(self._like.dtype)

    def _fold(self, dtype: torch.dtype) -> Folded:
        fused = fused_kernels(self._like.dtype, self._like.device)
        folded, parts = self._folded, self._parts
        self._folded, self._parts = None, []
        result: Folded = (fused.fold if fused else fold_in_torch)(folded, parts, self._shape, dtype)
        if self._release is not None:
            self._release()
        return result


def fold_to_fit(totals: Sequence[Total], nbytes: float) -> bool:
    """Fold as few as will bring them all within `nbytes`. Returns whether that could be done."""
    for total in sorted(totals, key=lambda total: -total.spare_bytes):
        if total.spare_bytes > 0 and sum(each.nbytes for each in totals) > nbytes:
            total.fold()
    return sum(total.nbytes for total in totals) <= nbytes


def fold_in_torch(
    folded: Folded | None, parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype
) -> Folded:
    """Add `parts` to what was folded before, which is used up. An infinite LSE marks a query with no keys."""
    wide = torch.promote_types(dtype, torch.float32)
    total, total_lse = folded or (parts[0].values.new_zeros(shape, dtype=wide), None)
    for where, values, lse in parts:
        if lse is None:
            total.index_add_(TOKENS, where.index, values.to(wide))
            continue
        if total_lse is None:
            total_lse = total.new_full(lse_shape(total), -math.inf)
        blind = lse.isinf()
        lse = lse.masked_fill(blind, -math.inf)
        before = total_lse.index_select(-1, where.index)
        share = (lse - before).sigmoid_().masked_fill_(blind, 0).mT[..., None]
        values = values.masked_fill(blind.mT[..., None], 0).to(wide)
        total.index_copy_(TOKENS, where.index, total.index_select(TOKENS, where.index).lerp_(values, share))
        total_lse.index_copy_(-1, where.index, torch.logaddexp(before, lse))
    return total.to(dtype), total_lse


def fused_kernels(dtype: torch.dtype, device: torch.device) -> ModuleType | None:
    """`merge_kernel`, if it serves such tensors."""
    return _load_kernels(device) if device.type == "cuda" and dtype != torch.float64 else None


@functools.cache
def _load_kernels(device: torch.device) -> ModuleType | None:
    if problem := toolchain.problem(device):
        message = f"Triton cannot run on {device}, so blocks are merged more slowly: {problem}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return None
    return importlib.import_module("attn.parallel.merge_kernel")
