"""Move per-token tensors between whole sequences and shards. `dim`, the axis of tokens, is negative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.execution.derivatives import first_order
from attn.parallel.peers import Peers
from attn.parallel.zigzag import Order

_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take(x: Tensor, order: Order, dim: int, tokens: slice, fill: float = 0) -> Tensor:
    """Part of all ranks' shards of `x`, laid end to end."""
    if bits := _stand_in(x):
        fill = torch.tensor(fill, dtype=x.dtype, device="cpu").view(bits).item()
        return take(x.view(bits), order, dim, tokens, fill).view(x.dtype)
    index = order.to_shards[tokens]
    if not x.shape[dim]:
        x = widen(x, dim, 1)  # for padding to point at
    taken = x.index_select(dim, index)
    if order.is_padding is None:
        return taken
    return taken.masked_fill_(order.is_padding[tokens].view(-1, *[1] * (-dim - 1)), fill)


def cut(x: Tensor, order: Order, dim: int, ranks: int) -> Tensor:
    """Every rank's shard of `x`, along a new first axis."""
    shards = take(x, order, dim, slice(None))
    return torch.unflatten(shards, dim, (ranks, shards.shape[dim] // ranks)).movedim(dim - 1, 0)


def join(shards: Tensor, places: Tensor, dim: int) -> Tensor:
    """The inverse of `cut`. `places` tells where each token lies once the shards are laid end to end."""
    return select(shards.movedim(0, dim - 1).flatten(dim - 1, dim), places, dim)


def select(x: Tensor, index: Tensor, dim: int) -> Tensor:
    if bits := _stand_in(x):
        return x.view(bits).index_select(dim, index).view(x.dtype)
    return x.index_select(dim, index)


def widen(x: Tensor, dim: int, tokens: int) -> Tensor:
    """With zeros at its end, since a collective takes the same size from every rank."""
    if bits := _stand_in(x):
        return widen(x.view(bits), dim, tokens).view(x.dtype)
    return torch.cat([x, x.new_zeros(*x.shape[:dim], tokens - x.shape[dim], *x.shape[dim:][1:])], dim)


def gather(x: Tensor, lines: Sequence[Peers]) -> Tensor:
    """The `x` of every rank in a mesh, along a new first axis. Its backward adds up all ranks' gradients."""
    x = x[None]
    for peers in reversed(lines):
        x = _Gather.apply(x, peers).flatten(0, 1)
    return x


def _stand_in(x: Tensor) -> torch.dtype | None:
    """PyTorch cannot index or fill these dtypes, so their bits move as integers, which have no gradient."""
    if x.is_floating_point() and x.itemsize == 1 and not x.requires_grad:
        return torch.int8
    return _UNSIGNED.get(x.dtype)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.gather(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return first_order(lambda: ctx.peers.all_to_all(gradient).sum(0).to(gradient.dtype), gradient), None
