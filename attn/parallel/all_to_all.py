"""Trade a share of the tokens with all heads for all the tokens with a share of the heads, and back."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from attn.parallel.blocks import TOKENS
from attn.parallel.peers import Peers
from attn.parallel.sharding import cut, join
from attn.parallel.zigzag import Order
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
    """The two directions are each other's inverse, and so each other's backward."""

    peers: Peers
    order: Order | None  # None for one rank

    def to_heads(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        shares = x.unflatten(_HEADS, (self.peers.size, -1)).movedim(_HEADS - 1, 0)
        return join(self.peers.all_to_all(shares), self.order.to_whole, TOKENS)

    def to_tokens(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        shares = self.peers.all_to_all(cut(x, self.order, TOKENS, self.peers.size))
        return shares.movedim(0, _HEADS - 1).flatten(_HEADS - 1, _HEADS)

    def shape_of_tokens(self, x: Tensor) -> tuple[int, ...]:
        """That of `to_tokens(x)`."""
        *batch, tokens, heads, dim = x.shape
        return *batch, tokens // self.peers.size, heads * self.peers.size, dim

    def own(self, by_head: Tensor) -> Tensor:
        """A view of this rank's share of (heads,)."""
        return by_head.chunk(self.peers.size)[self.peers.rank]

    def lse_to_tokens(self, lse: Tensor) -> Tensor:
        return lse if self.order is None else self.to_tokens(lse.mT[..., None])[..., 0].mT.contiguous()
