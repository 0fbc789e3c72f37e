"""The ring: at each step every rank works on the keys of the rank some distance behind it.

Keys come straight from their owner, and their gradients go straight back. Nothing is relayed, so only
keys that the mask shows are sent, and gradients travel in the input's dtype yet are summed in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.call import Call
from attn.parallel import lanes
from attn.parallel.blocks import Block, BlockMaker, Cutter, Selection
from attn.parallel.merge import Total
from attn.parallel.peers import Peers, Pending
from attn.parallel.pieces import Mask, Piece
from attn.parallel.strategy import Attended, BackwardPass, ForwardPass, Strategy, pairs

_Result = TypeVar("_Result")


class Step(NamedTuple):
    source: int
    blocks: list[Block]  # this rank's, on the keys of `source`
    target: int
    lent: list[Selection]  # this rank's keys in each block of `target`


class Ring(Strategy):
    def __init__(self, mask: Mask, call: Call, rank: int) -> None:
        size = sum(mask.layout.rooms) // mask.ranks
        maker = BlockMaker(call, size, size)
        self.steps = []
        # Nearest ranks first: a short window reaches no others, and so its steps overlap each other.
        # Idle steps stay in the list, which keeps all ranks' exchanges in one order.
        for distance in sorted(range(mask.ranks), key=lambda ahead: min(ahead, mask.ranks - ahead)):
            source, target = (rank - distance) % mask.ranks, (rank + distance) % mask.ranks
            blocks = [maker.block(pieces) for pieces in mask.against_shard(rank, source)]
            lent = [maker.keys(pieces) for pieces in mask.against_shard(target, rank)]
            self.steps.append(Step(source, blocks, target, lent))

    @staticmethod
    def all_pieces(mask: Mask) -> Iterator[list[Piece]]:
        for rank, source in product(range(mask.ranks), repeat=2):
            yield from mask.against_shard(rank, source)

    def forward(self, backend: Backend, peers: Peers, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        forward = ForwardPass(backend, q, v)
        for step, results in self._run(forward.launch, peers, k, v):
            for block, result in zip(step.blocks, results, strict=True):
                forward.add(block, result)
        return forward.result()

    def backward(
        self, backend: Backend, peers: Peers, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended
    ) -> Gradients:
        backward = BackwardPass(backend, dout, q, saved)
        dk, dv = Total(k.shape, k), Total(v.shape, v)

        def collect(lent: Sequence[Selection], returning: Pending) -> None:
            for where, (part_dk, part_dv) in zip(lent, pairs(returning()), strict=True):
                dk.add(where, part_dk)
                dv.add(where, part_dv)

        owed: tuple[Sequence[Selection], Pending] = ((), list)
        for step, results in self._run(backward.launch, peers, k, v):
            gradients = [x for each in zip(step.blocks, results, strict=True) for x in backward.add(*each)]
            collect(*owed)  # these travelled while this step's blocks ran
            if step.source == peers.rank:
                owed = step.lent, gradients.copy
            else:
                shapes = [where.shape_in(x) for where in step.lent for x in (k, v)]
                owed = step.lent, peers.exchange(step.source, gradients, step.target, shapes, k)
        dq = backward.dq.sum()
        collect(*owed)
        return dq, dk.sum(), dv.sum()

    def _run(
        self,
        launch: Callable[[Block, Tensor, Tensor], Callable[[], _Result]],
        peers: Peers,
        k: Tensor,
        v: Tensor,
    ) -> Iterator[tuple[Step, list[_Result]]]:
        launches = (
            (step, [launch(block, *next(keys)) for block in step.blocks])
            for step, keys in self._rounds(peers, k, v)
        )
        return lanes.overlapped(launches, lanes.home_stream(k.device) if peers.size > 1 else None)

    def _rounds(
        self, peers: Peers, k: Tensor, v: Tensor
    ) -> Iterator[tuple[Step, Iterator[Sequence[Tensor]]]]:
        """Each step with its blocks' keys and values, while those of the next step are on their way."""
        if peers.size > 1:
            k, v = k.contiguous(), v.contiguous()  # once, and not for each send
        own = Cutter(k, v)
        step, *later = self.steps
        keys: Iterator[Sequence[Tensor]] = map(own, step.lent)
        for following in later:
            sent = [x for where in following.lent for x in own(where)]
            shapes = [block.keys.shape_in(x) for block in following.blocks for x in (k, v)]
            arriving = peers.exchange(following.target, sent, following.source, shapes, k)
            yield step, keys
            step, keys = following, pairs(arriving())
        yield step, keys
