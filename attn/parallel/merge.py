"""Combine blocks' results in float32: gradients by adding, outputs by their log-sum-exp."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.backends.base import describe_error
from attn.errors import FallbackWarning
from attn.parallel.blocks import TOKENS, Selection
from attn.spec.call import lse_shape

# Parts wait until there are this many, and are then folded in one pass over memory. A float32 total is
# twice the size of a part and is both read and written, so passes cost more than the parts do.
DEPTH = 8


class Part(NamedTuple):
    where: Selection
    values: Tensor
    lse: Tensor | None


Folded: TypeAlias = tuple[Tensor, Tensor | None]
Fold: TypeAlias = Callable[[Folded | None, Sequence[Part], Sequence[int], torch.dtype], Folded]


class Total:
    """A tensor of `shape`, made from parts that each cover some of its tokens. Other tokens are zero."""

    def __init__(self, shape: Sequence[int], like: Tensor) -> None:
        self._shape, self._like = shape, like
        self._wide = torch.promote_types(like.dtype, torch.float32)
        self._folded: Folded | None = None
        self._parts: list[Part] = []

    def add(self, where: Selection, values: Tensor, lse: Tensor | None = None) -> None:
        if len(self._parts) == DEPTH:
            self._folded = self._fold(self._wide)
        self._parts.append(Part(where, values, lse))

    def sum(self) -> Tensor:
        return self._finish()[0]

    def merged(self) -> tuple[Tensor, Tensor]:
        out, lse = self._finish()
        return out, out.new_full(lse_shape(out), -math.inf, dtype=self._wide) if lse is None else lse

    def _finish(self) -> Folded:
        if not self._parts:
            return self._like.new_zeros(self._shape), None
        if self._folded is None and len(self._parts) == 1 and self._parts[0].where.is_whole:
            return self._parts.pop()[1:]
        return self._fold(self._like.dtype)

    def _fold(self, dtype: torch.dtype) -> Folded:
        fold = _gpu_fold(self._like.device) if self._like.is_cuda and self._wide == torch.float32 else None
        folded, parts = self._folded, self._parts
        self._folded, self._parts = None, []
        return (fold or fold_in_torch)(folded, parts, self._shape, dtype)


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


@functools.cache
def _gpu_fold(device: torch.device) -> Fold | None:
    """Triton comes with PyTorch on Linux, but needs a C compiler, which slim images leave out."""
    try:
        from attn.parallel import merge_kernel

        merge_kernel.check_toolchain()
    except Exception as error:
        message = f"Triton cannot run on {device}, so blocks are merged more slowly: {describe_error(error)}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return None
    return merge_kernel.fold
