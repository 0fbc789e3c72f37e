"""Turn a mask into a window and sequence lengths, which every fused kernel takes. Works on the host."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.api import attention
from attn.integrations.transformers.documents import lengths_of
from attn.integrations.transformers.mask import Mask
from attn.integrations.transformers.patterns import Pattern
from attn.spec.lengths import Packing

_OPEN = (None, None)


class Layout(NamedTuple):
    """One attention call. With no packing it is dense. None stands for all the keys, or all the tokens."""

    keys: slice | None = None
    window: tuple[int | None, int | None] = _OPEN
    packing: Packing | None = None
    real_q: tuple[Tensor, ...] | None = None  # rows and columns
    real_kv: tuple[Tensor, ...] | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        if self.keys is not None:
            k, v = k[:, self.keys], v[:, self.keys]
        if self.packing is None:
            return attention(q, k, v, window_size=self.window, **options)  # type: ignore[no-any-return]
        packed = _pack(q, self.real_q), _pack(k, self.real_kv), _pack(v, self.real_kv)
        out: Tensor = attention(
            *packed, qkv_format="thd", packing=self.packing, window_size=self.window, **options
        )
        if self.real_q is None:
            return out.reshape(*q.shape[:-1], out.shape[-1])
        return out.new_zeros(*q.shape[:-1], out.shape[-1]).index_put_(self.real_q, out)


def lay_out(mask: Mask, documents: Tensor | None, device: torch.device) -> Layout | None:
    """None if only a matrix can express it. `documents` are those that the mask does not hold itself."""
    (batch, queries, room), pattern, real = mask.sizes, mask.pattern, mask.host_real
    if pattern is None or (real is None and mask.real is not None):
        return None
    if queries == 1:
        return Layout() if real is None else _of_one_query(real, device)
    shift, window = int(mask.shift), (pattern.left, pattern.right)
    groups = _groups(pattern, queries, real)
    if groups is None:
        return None
    if documents is not None:
        groups.append(documents)
    start, stop = 0, room
    if window != _OPEN or groups:  # without keys behind every window, or at the empty end of a static cache
        start, stop = 0 if pattern.left is None else max(0, shift - pattern.left), shift + queries
        if shift < 0 or stop > room or (stop < room and pattern.right != 0) or (groups and shift):
            return None
    keys = None if (start, stop) == (0, room) else slice(start, stop)
    if real is not None:
        real = real[:, start:stop]
        real = None if real.all() else real
    documents = torch.stack([group.expand(batch, -1) for group in groups]).sum(0) if groups else None
    if real is not None:
        return _of_padding(Layout(keys, window), real, queries, documents, device)
    if documents is None or (documents[:, 0] == documents[:, -1]).all():
        return Layout(keys, window)
    return Layout(keys, window, Packing(seqlens_q=lengths_of(documents, None), device=device))


def _groups(pattern: Pattern, queries: int, real: Tensor | None) -> list[Tensor] | None:
    """Numbers that rise along each row, and that a query shares with every key it sees."""
    groups = []
    if pattern.documents is not None:
        groups.append(pattern.documents.cpu())
        if (groups[0].diff() < 0).any():
            return None
    places = torch.arange(queries, device="cpu")
    # A window measured in position ids is the same window where they count each document's tokens.
    if pattern.positions is not None:
        places = pattern.positions.cpu()
        steps = places.diff()
        if real is not None:
            steps = steps.where(real[:, 1:queries] & real[:, : queries - 1], 1)
        if not groups or ((steps != 1) & (groups[0].diff() == 0)).any():
            return None
    if pattern.chunks is not None:
        size, first = pattern.chunks
        changes = ((places - first.cpu()[:, None]) // size).diff() != 0
        groups.append(torch.nn.functional.pad(changes, (1, 0)).cumsum(1))
    return groups


def _of_one_query(real: Tensor, device: torch.device) -> Layout:
    lengths = real.sum(1).tolist()
    start = int(real[0].byte().argmax())
    keys = slice(start, start + lengths[0])
    if min(lengths) == max(lengths) > 0 and real[:, keys].all():
        return Layout(keys)
    packing = Packing(seqlens_q=[1] * len(lengths), cu_seqlens_kv=_offsets(lengths), device=device)
    return Layout(packing=packing, real_kv=_on_device(real.nonzero(), device))


def _of_padding(
    dense: Layout, real_kv: Tensor, queries: int, documents: Tensor | None, device: torch.device
) -> Layout | None:
    (left, right), (batch, keys) = dense.window, real_kv.shape
    # Kernels align the last query with the last key, so a query is dropped along with its own key.
    is_aligned = dense.window != _OPEN or documents is not None
    real_q = real_kv[:, -queries:] if is_aligned else real_kv.new_ones(batch, queries)
    index_q, index_kv = real_q.nonzero(), real_kv.nonzero()
    has_window = any(side is not None and side < keys - 1 for side in (left, right or None))
    if has_window and _has_gaps(index_kv, documents):
        return None
    lengths_q, lengths_kv = real_q.sum(1), real_kv.sum(1)
    if documents is not None:
        lengths_q = lengths_kv = lengths_of(documents, real_kv)
    if right == 0 and not torch.is_grad_enabled():
        # Generation reads the last position even when it is padding: it becomes a sequence of its own.
        rows = (~real_q[:, -1]).nonzero()[:, 0]
        seen = real_kv & ~real_q[:, -1:]
        if left is not None:
            seen[:, : -left - 1] = False
        if documents is not None:
            seen &= documents == documents[:, -1:]
        index_q = torch.cat([index_q, torch.stack([rows, torch.full_like(rows, queries - 1)], dim=1)])
        index_kv = torch.cat([index_kv, seen.nonzero()])
        lengths_q = torch.cat([lengths_q, torch.ones_like(rows)])
        lengths_kv = torch.cat([lengths_kv, seen.sum(1)[rows]])
    if not len(index_kv):
        return None
    packing = Packing(seqlens_q=lengths_q, cu_seqlens_kv=_offsets(lengths_kv.tolist()), device=device)
    on_device = None if real_q.all() else _on_device(index_q, device)
    return dense._replace(packing=packing, real_q=on_device, real_kv=_on_device(index_kv, device))


def _has_gaps(index: Tensor, documents: Tensor | None) -> bool:
    """Dropping padding from between a sequence's tokens would draw distant ones into the window."""
    rows, columns = index.mT
    gaps = (rows.diff() == 0) & (columns.diff() > 1)
    return bool((gaps if documents is None else gaps & (documents[rows, columns].diff() == 0)).any())


def _offsets(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def _on_device(index: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    return index.mT.contiguous().to(device).unbind()


def _pack(x: Tensor, real: tuple[Tensor, ...] | None) -> Tensor:
    return x.flatten(0, 1) if real is None else x[real]
