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
from attn.spec.call import Call


class AllGather(ZigzagStrategy):
    def __init__(self, mask: ZigzagMask, call: Call, backend: Backend, peers: Peers) -> None:
        maker = BlockMaker(backend, call, sum(mask.layout.widths) // mask.ranks, sum(mask.layout.lengths))
        self.blocks = [maker.block(rectangles) for rectangles in mask.against_whole(peers.rank)]
        self._peers, self._order = peers, mask.layout.spread(mask.ranks).order(call.device)

    @staticmethod
    def all_rectangles(mask: ZigzagMask) -> Iterator[list[Rectangle]]:
        for rank in range(mask.ranks):
            yield from mask.against_whole(rank)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        k, v = self._gather(k), self._gather(v)
        forward = ForwardPass(q, v)
        for block in self.blocks:
            forward.run(block, block.keys.take(k), block.keys.take(v))
        return forward.result()

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended) -> Gradients:
        k, v = self._gather(k), self._gather(v)  # again, or every layer would hold them whole
        backward = BackwardPass(dout, q, saved)
        dk, dv = Total(k.shape, k), Total(v.shape, v)
        for block in self.blocks:
            part_dk, part_dv = backward.run(block, block.keys.take(k), block.keys.take(v))
            dk.add(block.keys, part_dk)
            dv.add(block.keys, part_dv)
        return backward.dq.sum(), self._reduce(dk.sum()), self._reduce(dv.sum())

    def _gather(self, x: Tensor) -> Tensor:
        return join(self._peers.gather(x), self._order, TOKENS)

    def _reduce(self, x: Tensor) -> Tensor:
        """A reduce-scatter that sends the input's dtype and adds in float32."""
        shares = self._peers.all_to_all(cut(x, self._order, TOKENS, self._peers.size))
        return shares.sum(0, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)
