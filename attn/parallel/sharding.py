"""Move per-token tensors between whole sequences and shards. `dim`, the axis of tokens, is negative."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.execution.derivatives import first_order
from attn.parallel.peers import Peers

_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Tokens(NamedTuple):
    """Which of a tensor's tokens to take."""

    places: Tensor  # any valid token stands in for padding
    is_padding: Tensor | None


class Order(NamedTuple):
    """Between the whole sequences, and all ranks' shards laid end to end, each as wide as the widest."""

    to_shards: Tokens
    to_whole: Tokens


class Layout:
    """Each rank's spans of a batch's real tokens. Negative numbers are padding."""

    def __init__(self, spans: Sequence[Sequence[range]]) -> None:
        self.counts = [sum(map(len, shard)) for shard in spans]
        self.total = sum(len(span) for shard in spans for span in shard if span.start >= 0)
        self.shard = functools.cache(functools.partial(_shard, spans))
        self.order = functools.cache(functools.partial(_order, spans, self.counts))


@torch.inference_mode(False)  # autograd saves these, perhaps long after they were made
def _shard(spans: Sequence[Sequence[range]], rank: int, device: torch.device) -> Tokens:
    return _tokens(indices(spans[rank]), device)


@torch.inference_mode(False)
def _order(spans: Sequence[Sequence[range]], counts: Sequence[int], device: torch.device) -> Order:
    widened = ([*shard, range(count - max(counts), 0)] for shard, count in zip(spans, counts, strict=True))
    held = indices(span for shard in widened for span in shard)
    (real,) = (held >= 0).nonzero(as_tuple=True)
    places = torch.empty_like(real).index_copy_(0, held[real], real)
    return Order(_tokens(held, device), Tokens(places.to(device), None))


def _tokens(held: Tensor, device: torch.device) -> Tokens:
    is_padding = held < 0
    return Tokens(held.clamp(min=0).to(device), is_padding.to(device) if is_padding.any() else None)


def indices(spans: Iterable[range]) -> Tensor:
    """The members of `spans`, end to end, on the host."""
    bounds = torch.tensor([(span.start, len(span)) for span in spans], dtype=torch.int64, device="cpu")
    starts, lengths = bounds.view(-1, 2).unbind(1)
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


def take(x: Tensor, tokens: Tokens, dim: int, fill: float = 0) -> Tensor:
    if bits := _stand_in(x):
        if tokens.is_padding is not None:
            fill = torch.tensor(fill, dtype=x.dtype, device="cpu").view(bits).item()
        return take(x.view(bits), tokens, dim, fill).view(x.dtype)
    if not x.shape[dim]:
        x = widen(x, dim, 1)  # for padding to point at
    taken = x.index_select(dim, tokens.places)
    if tokens.is_padding is None:
        return taken
    return taken.masked_fill_(tokens.is_padding.view(-1, *[1] * (-dim - 1)), fill)


def cut(x: Tensor, order: Order, dim: int, ranks: int) -> Tensor:
    """Every rank's shard of `x`, along a new first axis."""
    shards = take(x, order.to_shards, dim)
    return torch.unflatten(shards, dim, (ranks, shards.shape[dim] // ranks)).movedim(dim - 1, 0)


def join(shards: Tensor, order: Order, dim: int) -> Tensor:
    """The inverse of `cut`."""
    return take(shards.movedim(0, dim - 1).flatten(dim - 1, dim), order.to_whole, dim)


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
