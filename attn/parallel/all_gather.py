"""Every rank gathers all keys and values, and attends to them with its own queries."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.parallel.blocks import TOKENS, BlockMaker
from attn.parallel.masks import Rectangle, ZigzagMask
from attn.parallel.merge import Total
from attn.parallel.peers import Peers
from attn.parallel.sharding import cut, join
from attn.parallel.strategy import Attended, BackwardPass, ForwardPass, ZigzagStrategy
from attn.parallel.zigzag import order_of
from attn.spec.call import Call


class AllGather(ZigzagStrategy):
    def __init__(self, mask: ZigzagMask, call: Call, rank: int) -> None:
        maker = BlockMaker(call, sum(mask.layout.widths) // mask.ranks, sum(mask.layout.lengths))
        self.blocks = [maker.block(rectangles) for rectangles in mask.against_whole(rank)]
        self._order = order_of(mask.layout, mask.ranks, call.device)

    @staticmethod
    def all_rectangles(mask: ZigzagMask) -> Iterator[list[Rectangle]]:
        for rank in range(mask.ranks):
            yield from mask.against_whole(rank)

    def forward(self, backend: Backend, peers: Peers, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        k, v = self._gather(peers, k), self._gather(peers, v)
        forward = ForwardPass(backend, q, v)
        for block in self.blocks:
            forward.run(block, block.keys.take(k), block.keys.take(v))
        return forward.result()

    def backward(
        self, backend: Backend, peers: Peers, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended
    ) -> Gradients:
        k, v = self._gather(peers, k), self._gather(peers, v)  # again, or every layer would hold them whole
        backward = BackwardPass(backend, dout, q, saved)
        dk, dv = Total(k.shape, k), Total(v.shape, v)
        for block in self.blocks:
            part_dk, part_dv = backward.run(block, block.keys.take(k), block.keys.take(v))
            dk.add(block.keys, part_dk)
            dv.add(block.keys, part_dv)
        return backward.dq.sum(), self._reduce(peers, dk.sum()), self._reduce(peers, dv.sum())

    def _gather(self, peers: Peers, x: Tensor) -> Tensor:
        return join(peers.gather(x), self._order.to_whole, TOKENS)

    def _reduce(self, peers: Peers, x: Tensor) -> Tensor:
        """A reduce-scatter that sends the input's dtype and adds in float32."""
        shares = peers.all_to_all(cut(x, self._order, TOKENS, peers.size))
        return shares.sum(0, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)
