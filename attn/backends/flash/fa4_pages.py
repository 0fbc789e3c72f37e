"""Give a paged cache to FA4."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SMALL_PAGE = 16  # every tile of keys is a multiple of it, and none is as small
_SMALLEST_TILE, _LARGEST_TILE = 64, 192
_BLACKWELL_DECODING_TILE = 128


def arguments(k: Tensor, v: Tensor, table: Tensor, is_blackwell: bool) -> dict[str, Any]:
    """Where a page holds whole tiles, a kernel may load the slots after the last key, and pass their NaN on.

    With smaller pages it loads key by key and stops in time, so it is then shown each page as several.
    """
    if _may_load_whole_tiles(k.shape[1], is_blackwell):
        k, v, table = _in_small_pages(k, v, table)
    return {"k": k, "v": v, "page_table": table, "cu_seqlens_k": None}


def _may_load_whole_tiles(page_size: int, is_blackwell: bool) -> bool:
    """When a page is one tile, and in Blackwell's decoding kernel when it is several."""
    if is_blackwell and page_size % _BLACKWELL_DECODING_TILE == 0:
        return True
    return _SMALLEST_TILE <= page_size <= _LARGEST_TILE and page_size % _SMALL_PAGE == 0


def _in_small_pages(k: Tensor, v: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    parts = k.shape[1] // _SMALL_PAGE
    step = k.stride(0) // (_SMALL_PAGE * k.stride(1))  # more than `parts` where k's and v's pages alternate
    if any(x.stride(0) != step * _SMALL_PAGE * x.stride(1) for x in (k, v)):
        k, v, step = k.contiguous().view(k.shape), v.contiguous().view(v.shape), parts
    count = (len(k) - 1) * step + parts
    k, v = (
        x.as_strided((count, _SMALL_PAGE, *x.shape[2:]), (_SMALL_PAGE * x.stride(1), *x.stride()[1:]))
        for x in (k, v)
    )
    within = torch.arange(parts, dtype=torch.int32, device=table.device)
    return k, v, torch.add(within, table[..., None], alpha=step).flatten(1)
