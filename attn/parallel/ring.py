"""The ring: at each step every rank works on the keys of one or two ranks some distance behind it.

Keys come straight from their owner, and their gradients go straight back. Nothing is relayed, so only
keys that the mask shows are sent, and gradients travel in the input's dtype yet are summed in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.parallel import lanes
from attn.parallel.blocks import Block, BlockMaker, Cutter, Selection
from attn.parallel.layout import Layout
from attn.parallel.merge import Total
from attn.parallel.peers import Peers, Pending, Route, Run
from attn.parallel.pieces import Mask, Piece
from attn.parallel.strategy import Attended, BackwardPass, ForwardPass, Strategy, pairs
from attn.parallel.turns import Turn, dense_batch, fetches, pays_to_pair, turns
from attn.spec.call import Call

_Result = TypeVar("_Result")


class Leg(NamedTuple):
    """Keys and values on their way. Their gradients take the same route back."""

    keys: Selection
    route: Route


class Step(NamedTuple):
    blocks: list[Block]  # this rank's
    borrowed: list[Leg]  # the keys of each
    lent: list[Leg]  # this rank's keys in other ranks' blocks


class Ring(Strategy):
    def __init__(self, mask: Mask, call: Call, rank: int) -> None:
        size, batch = sum(mask.layout.rooms) // mask.ranks, dense_batch(mask, call)
        maker = BlockMaker(call, size, size)

        def step(turn: Turn) -> Step:
            own = fetches(mask, rank, turn.sources, batch)
            blocks = [maker.block(fetch.pieces) for fetch in own]
            borrowed = [Leg(block.keys, fetch.route) for block, fetch in zip(blocks, own, strict=True)]
            lent = [
                Leg(maker.keys(shares[rank]), tuple(Run(target, n) for peer, n in route if peer == rank))
                for target in turn.targets
                for _, shares, route in fetches(mask, target, turn.targets_sources, batch)
                if rank in shares
            ]
            return Step(blocks, borrowed, lent)

        # Idle steps stay in the list, which keeps all ranks' exchanges in one order.
        self.steps = [step(turn) for turn in turns(rank, mask.ranks, pays_to_pair(mask, call))]

    @staticmethod
    def all_pieces(mask: Mask, call: Call, layout: Layout) -> Iterator[list[Piece]]:
        paired, mask = pays_to_pair(mask, call), mask._replace(layout=layout)
        for rank in range(mask.ranks):
            for turn in turns(rank, mask.ranks, paired):
                yield from (fetch.pieces for fetch in fetches(mask, rank, turn.sources))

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

        def collect(lent: Sequence[Leg], returning: Pending) -> None:
            for leg, (part_dk, part_dv) in zip(lent, pairs(returning()), strict=True):
                dk.add(leg.keys, part_dk)
                dv.add(leg.keys, part_dv)

        owed: tuple[Sequence[Leg], Pending] = ((), list)
        for step, results in self._run(backward.launch, peers, k, v):
            gradients = [x for each in zip(step.blocks, results, strict=True) for x in backward.add(*each)]
            collect(*owed)  # these travelled while this step's blocks ran
            if step is self.steps[0]:
                owed = step.lent, gradients.copy
            else:
                owed = step.lent, _swap(peers, gradients, step.borrowed, step.lent, k, v)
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
        keys: Iterator[Sequence[Tensor]] = (own(leg.keys) for leg in step.lent)
        for following in later:
            sent = [x for leg in following.lent for x in own(leg.keys)]
            arriving = _swap(peers, sent, following.lent, following.borrowed, k, v)
            yield step, keys
            step, keys = following, pairs(arriving())
        yield step, keys


def _swap(
    peers: Peers, sent: Sequence[Tensor], outward: Sequence[Leg], inward: Sequence[Leg], k: Tensor, v: Tensor
) -> Pending:
    """Each leg carries two tensors: one like `k`, and then one like `v`."""
    routes = (leg.route for leg in outward for _ in (k, v))
    expected = [(leg.keys.shape_in(x), leg.route) for leg in inward for x in (k, v)]
    return peers.exchange(list(zip(sent, routes, strict=True)), expected, k)
