"""Trade a share of the tokens with all heads for all the tokens with a share of the heads, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.parallel.blocks import TOKENS
from attn.parallel.peers import Peers
from attn.parallel.sharding import Order, cut, join
from attn.spec.call import Call

_HEADS = -2


def split_heads(call: Call, ranks: int) -> Call:
    """`call` on one rank's share of the heads."""
    if call.heads_kv % ranks:
        raise ValueError(
            f"all-to-all cannot split {call.heads_q} query heads and {call.heads_kv} key heads over {ranks} "
            f"ranks: both must be multiples of {ranks}. The ring and all-gather take any number"
        )
    return call._replace(heads_q=call.heads_q // ranks, heads_kv=call.heads_kv // ranks)


class HeadExchange(NamedTuple):
    peers: Peers
    order: Order

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor | None, ...]:
        own_sinks = None if sinks is None else sinks.chunk(self.peers.size)[self.peers.rank]
        return *_Exchange.apply(self._to_heads, self._to_tokens, q, k, v), own_sinks

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        (out,) = _Exchange.apply(self._to_tokens, self._to_heads, out)
        return out, self._to_tokens(lse.mT[..., None])[..., 0].mT.contiguous()

    def _to_heads(self, x: Tensor) -> Tensor:
        shares = x.unflatten(_HEADS, (self.peers.size, -1)).movedim(_HEADS - 1, 0)
        return join(self.peers.all_to_all(shares), self.order, TOKENS)

    def _to_tokens(self, x: Tensor) -> Tensor:
        shares = self.peers.all_to_all(cut(x, self.order, TOKENS, self.peers.size))
        return shares.movedim(0, _HEADS - 1).flatten(_HEADS - 1, _HEADS)


class _Exchange(torch.autograd.Function):
    """The two directions are each other's inverse, and so each other's backward."""

    @staticmethod
    def forward(
        ctx: Any, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.directions = back, there
        return tuple(map(there, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Exchange.apply(*ctx.directions, *gradients)
