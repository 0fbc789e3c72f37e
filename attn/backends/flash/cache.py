"""Read a key-value cache in place: dense k and v, of which each row uses its first `used_kv` tokens."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attn import torch_private
from attn.backends.flash import fa2_kernel
from attn.backends.flash.binding import shaped_like, signed_window
from attn.spec.call import Call
from attn.spec.lengths import may_read

CANNOT_MEND = "loads a cache's unused values, and no other kernel could redo this call if they held NaN"


class PackedCache(NamedTuple):
    """The FA2 kernel takes `used_kv` only with packed input, so each row is a sequence that stops early."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, call: Call) -> PackedCache:
        batch, room = k.shape[:2]
        (by_row, *of_k), (v_by_row, *of_v) = k.stride(), v.stride()
        step = room if batch == 1 else by_row // of_k[0]
        if batch > 1 and (by_row, v_by_row) != (step * of_k[0], step * of_v[0]):  # rows lie inside tokens
            return PackedCache.of(q, k.contiguous(), v.contiguous(), call)
        tokens = (batch - 1) * step + room
        k, v = k.as_strided((tokens, *k.shape[2:]), of_k), v.as_strided((tokens, *v.shape[2:]), of_v)
        max_q, max_kv = fa2_kernel.packed_bounds(call)
        cu_q, cu_kv = _starts(batch, q.shape[1], q.device), _starts(batch, step, q.device)
        return PackedCache(q.flatten(0, 1), k, v, cu_q, cu_kv, 1 if splits_keys(call) else max_q, max_kv)


def splits_keys(call: Call) -> bool:
    """The FA2 kernel's decoding mode: it reads keys once for a group of heads, and spreads them over SMs."""
    grouped = call.heads_q > call.heads_kv
    return grouped and call.extent.max_q == 1 and not (call.needs_lse or call.windowed)


def bundled_flash(q: Tensor, k: Tensor, v: Tensor, call: Call, used_kv: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch's copy of the FA2 kernel, with its LSE as it comes. It loads nothing past a row's last key."""
    left, right = signed_window(call)
    out, lse, *_ = torch_private.flash_forward(
        *PackedCache.of(q, k, v, call),
        *(0.0, call.causal, False),
        scale=call.scale,
        window_size_left=left,
        window_size_right=right,
        seqused_k=used_kv,
    )
    return shaped_like(q, out, lse, call)


def can_mend(call: Call) -> bool:
    return not (call.softcap or call.num_splits or any(fa2_kernel.limits(call)))


def mend(out: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call, used_kv: Tensor) -> Tensor:
    """For a kernel that loads whole tiles, where a NaN among the unused values reaches the output.

    Such rows are done again by `bundled_flash`. It is given no keys for the rest, and so returns at once.
    """
    spoiled = out.isnan().flatten(1).any(1)
    # Asking for the LSE keeps it out of its decoding mode, which takes more launches.
    again, _ = bundled_flash(q, k, v, call._replace(needs_lse=True), used_kv * spoiled)
    return again.where(spoiled.view(-1, 1, 1, 1), out)


def _starts(batch: int, step: int, device: torch.device) -> Tensor:
    make = _kept_starts if may_read(device) else _kept_starts.__wrapped__
    return make(batch, step, device, torch_private.current_stream(device))


@functools.lru_cache(maxsize=64)
def _kept_starts(batch: int, step: int, device: torch.device, stream: int) -> Tensor:
    return torch.arange(0, batch * step + 1, step, dtype=torch.int32, device=device)
