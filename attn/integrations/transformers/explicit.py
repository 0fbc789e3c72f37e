"""Attention under a matrix, for what a window and lengths cannot express."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attn.api import attention
from attn.integrations.transformers.mask import Mask
from attn.integrations.transformers.settings import refuse


def matrix_of(mask: Mask, documents: Tensor | None, device: torch.device) -> Tensor | None:
    matrix = mask.visible() if mask.additive is None else mask.additive
    matrix = None if matrix is None else matrix.to(device)
    if documents is None:
        return matrix
    documents, (_, queries, keys) = documents.to(device), mask.sizes
    shift = mask.shift.to(device) if isinstance(mask.shift, Tensor) else mask.shift
    of_keys = documents[:, (torch.arange(keys, device=device) - shift).clamp(0, queries - 1)]
    return _joined(matrix, documents[:, None, :, None] == of_keys[:, None, None])


def with_terms(
    matrix: Tensor | None, module: torch.nn.Module, keywords: dict[str, Any], heads: int, keys: int
) -> Tensor | None:
    if (indices := keywords.get("indices")) is not None:  # sparse attention: (batch, queries, chosen keys)
        matrix = _joined(matrix, _chosen(indices, keys)[:, None])
    if (blocks := keywords.get("block_indices")) is not None:  # (batch, groups of heads, queries, chosen)
        size = getattr(getattr(module, "indexer", None), "block_size", None)
        if size is None:
            refuse("block_indices in a layer with no indexer.block_size")
        chosen = _chosen(blocks, -(-keys // size)).repeat_interleave(size, -1)[..., :keys]
        matrix = _joined(matrix, chosen.repeat_interleave(heads // blocks.shape[1], 1))
    bias: Tensor | None = keywords.get("position_bias")
    if bias is None or matrix is None:
        return matrix if bias is None else bias
    return _joined(bias, matrix) if matrix.dtype == torch.bool else bias + matrix


def attend(q: Tensor, k: Tensor, v: Tensor, matrix: Tensor | None, options: dict[str, Any]) -> Tensor:
    if matrix is not None and matrix.is_floating_point() and matrix.dtype not in (torch.float32, q.dtype):
        matrix = matrix.float()
    return attention(q, k, v, attn_mask=matrix, **options)  # type: ignore[no-any-return]


def _chosen(indices: Tensor, count: int) -> Tensor:
    """True at each index along the last axis. A negative one chooses nothing."""
    chosen = indices.new_zeros(*indices.shape[:-1], count + 1, dtype=torch.bool)
    return chosen.scatter(-1, indices.long().masked_fill(indices < 0, count), True)[..., :count]


def _joined(matrix: Tensor | None, visible: Tensor) -> Tensor:
    if matrix is None:
        return visible
    return matrix & visible if matrix.dtype == torch.bool else matrix.where(visible, -math.inf)
