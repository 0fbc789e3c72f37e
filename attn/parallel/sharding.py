"""Move per-token tensors between whole sequences and shards. `dim`, the axis of tokens, is negative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.parallel.layout import Order
from attn.parallel.peers import Peers


def take(x: Tensor, order: Order, dim: int, tokens: slice, fill: float = 0) -> Tensor:
    """Part of all ranks' shards of `x`, laid end to end."""
    index = order.to_shards[tokens]
    if not x.shape[dim]:
        x = torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim:][1:])], dim)  # for padding to point at
    taken = x.index_select(dim, index)
    if order.is_padding is None:
        return taken
    return taken.masked_fill_(order.is_padding[tokens].view(-1, *[1] * (-dim - 1)), fill)


def cut(x: Tensor, order: Order, dim: int, ranks: int) -> Tensor:
    """Every rank's shard of `x`, along a new first axis."""
    shards = take(x, order, dim, slice(None))
    return torch.unflatten(shards, dim, (ranks, shards.shape[dim] // ranks)).movedim(dim - 1, 0)


def join(shards: Tensor, order: Order, dim: int) -> Tensor:
    """The inverse of `cut`."""
    return shards.movedim(0, dim - 1).flatten(dim - 1, dim).index_select(dim, order.to_whole)


def gather(x: Tensor, lines: Sequence[Peers]) -> Tensor:
    """The `x` of every rank in a mesh, along a new first axis. Its backward adds up all ranks' gradients."""
    x = x[None]
    for peers in reversed(lines):
        x = _Gather.apply(x, peers).flatten(0, 1)
    return x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.gather(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.all_to_all(gradient).sum(0).to(gradient.dtype), None
