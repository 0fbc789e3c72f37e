"""The ring: at each step every rank works on the keys of the rank some distance behind it.

Keys come straight from their owner, and their gradients go straight back. Nothing is relayed, so only
keys that the mask shows are sent, and gradients travel in the input's dtype yet are summed in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.parallel.blocks import Block, BlockMaker, Selection
from attn.parallel.masks import TO_DIAGONAL, Rectangle, ZigzagMask
from attn.parallel.merge import Total, fold_to_fit
from attn.parallel.peers import Peers
from attn.parallel.strategy import Attended, BackwardPass, ForwardPass, ZigzagStrategy, pairs
from attn.parallel.streams import SideStream, overlapped
from attn.spec.call import Call

# A rank's peak memory is at most 9 times its q, k and v. The rest of that is for LSEs and indices.
_BUDGET = 8.8
_TILE = 128  # the most rows in a tile of FlashAttention's backward
_SEQUENCES_A_CALL = 64  # are allowed however small the shard
_Result = TypeVar("_Result")


class Step(NamedTuple):
    source: int  # whose keys this rank takes
    blocks: list[Block]
    target: int  # who takes this rank's keys
    lent: list[Selection]  # those keys, for each of the target's blocks

    @property
    def fetched(self) -> list[Selection]:
        return [block.keys for block in self.blocks]


class Ring(ZigzagStrategy):
    def __init__(self, mask: ZigzagMask, call: Call, backend: Backend, peers: Peers) -> None:
        self._peers, rank = peers, peers.rank
        size = sum(mask.layout.widths) // mask.ranks
        maker = BlockMaker(backend, call, size, size)

        most = max(_SEQUENCES_A_CALL, size // _TILE)  # so that a workspace's padding is at most a shard

        def calls(queries: int, keys: int) -> Iterator[list[Rectangle]]:
            for rectangles in mask.against_shard(queries, keys):
                yield from (rectangles[first : first + most] for first in range(0, len(rectangles), most))

        def step(distance: int) -> Step:
            source, target = (rank - distance) % mask.ranks, (rank + distance) % mask.ranks
            blocks, lent = map(maker.block, calls(rank, source)), map(maker.keys, calls(target, rank))
            return Step(source, list(blocks), target, list(lent))

        # Nearest ranks come first, since a short window reaches no others. Idle steps stay in the list,
        # which keeps all ranks' exchanges in one order.
        self.steps = list(map(step, sorted(range(mask.ranks), key=lambda n: min(n, mask.ranks - n))))
        # In other calls two steps at once could pass the ceiling. This too must be alike on all ranks.
        needs_room = mask.packed and (call.heads_q != call.heads_kv or len(mask.layout.lengths) > most)
        self._overlaps = mask.ranks > 1 and mask.window == TO_DIAGONAL and not needs_room
        self._sends_views = mask.ranks > 1 and all(
            len(keys.spans) == 1 for step in self.steps for keys in step.lent
        )
        self._spare_forward, self._spare_backward = _spare_bytes(self.steps, call, size, self._overlaps)

    @staticmethod
    def all_rectangles(mask: ZigzagMask) -> Iterator[list[Rectangle]]:
        for rank in range(mask.ranks):
            for source in range(mask.ranks):
                yield from mask.against_shard(rank, source)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        streams, release = self._streams(q)
        forward = ForwardPass(q, v, release)
        copied = _copied_bytes(k, v)
        for number, results in overlapped(self._launches(forward.launch, k, v), streams):
            for block in self.steps[number].blocks:
                forward.add(block, results.pop(0))
            if number < len(self.steps) - 1:
                fold_to_fit([forward.out], self._spare_forward[number] - copied)
        return forward.result()

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended) -> Gradients:
        streams, release = self._streams(q)
        backward = BackwardPass(dout, q, saved, release)
        dk, dv = Total(k.shape, k, release), Total(v.shape, v, release)
        totals, copied = (backward.dq, dk, dv), _copied_bytes(k, v)

        def collect(lent: Sequence[Selection], gradients: Sequence[Tensor]) -> None:
            for keys, (part_dk, part_dv) in zip(lent, pairs(gradients), strict=True):
                dk.add(keys, part_dk)
                dv.add(keys, part_dv)

        returning: Callable[[], list[Tensor]] | None = None
        for number, results in overlapped(self._launches(backward.launch, k, v), streams):
            step = self.steps[number]
            gradients = [x for block in step.blocks for x in backward.add(block, results.pop(0))]
            if returning is not None:  # these travelled while this step's blocks ran
                collect(self.steps[number - 1].lent, returning())
            if number:
                returning = _swap(self._peers, step.source, gradients, step.target, step.lent, k, v)
            else:
                collect(step.lent, gradients)
            if release is not None:
                release()
            del gradients
            spare = self._spare_backward[number] - copied
            if step is not self.steps[-1] and not fold_to_fit(totals, spare) and returning is not None:
                collect(step.lent, returning())  # early, since the ceiling comes before overlap
                returning = None
                fold_to_fit(totals, spare)
        dq = backward.dq.sum()
        if returning is not None:
            collect(self.steps[-1].lent, returning())
        return dq, dk.sum(), dv.sum()

    def _streams(self, q: Tensor) -> tuple[list[SideStream], Callable[[], None] | None]:
        """And what to call before their results are freed."""
        if not self._overlaps:
            return [], None
        streams = [SideStream(q.device, number) for number in range(2)]

        def release() -> None:
            for stream in streams:
                stream.follow()

        return streams, release

    def _launches(
        self, launch: Callable[[Block, Tensor, Tensor], Callable[[], _Result]], k: Tensor, v: Tensor
    ) -> Iterator[tuple[int, Iterator[Callable[[], _Result]]]]:
        """Each step's kernel calls, while the keys and values of the next step are on their way."""
        if self._sends_views:
            k, v = k.contiguous(), v.contiguous()  # once, and not for each send
        keys = [x for selection in self.steps[0].lent for x in (selection.take(k), selection.take(v))]

        def calls(step: Step) -> Iterator[Callable[[], _Result]]:
            return (launch(block, keys.pop(0), keys.pop(0)) for block in step.blocks)

        for number, following in enumerate(self.steps[1:]):
            sent = [x for selection in following.lent for x in (selection.take(k), selection.take(v))]
            arriving = _swap(self._peers, following.target, sent, following.source, following.fetched, k, v)
            del sent
            yield number, calls(self.steps[number])
            keys = arriving()
        yield len(self.steps) - 1, calls(self.steps[-1])


def _swap(
    peers: Peers,
    target: int,
    sent: list[Tensor],
    source: int,
    expected: list[Selection],
    k: Tensor,
    v: Tensor,
) -> Callable[[], list[Tensor]]:
    """Calling the result waits, and gives two tensors for each selection: one like `k`, then one like `v`."""
    received = [peers.buffer(keys.shape_in(x), x) for keys in expected for x in (k, v)]
    wait = peers.exchange([(target, x.contiguous()) for x in sent], [(source, x) for x in received])

    def arrived() -> list[Tensor]:
        wait()
        return [received.pop(0) for _ in range(len(received))]

    return arrived


def _copied_bytes(*tensors: Tensor) -> int:
    return sum(x.nbytes for x in tensors if not x.is_contiguous())


def _padding(block: Block) -> int:
    """The rows that a kernel adds to its workspace, so that each packed sequence starts a tile."""
    return _TILE * block.call.extent.batch if block.call.extent.packed else 0


def _spare_bytes(
    steps: Sequence[Step], call: Call, size: int, overlaps: bool
) -> tuple[list[float], list[float]]:
    """What results may take up while they wait to be folded, after each step, forward and backward.

    That is the budget, less all that is in flight at the next launch.
    """
    element = call.dtype.itemsize * (1 if call.extent.packed else call.extent.batch)
    query = element * call.heads_q * max(call.dim_qk, call.dim_v)  # bytes for one token
    key = element * call.heads_kv * (call.dim_qk + call.dim_v)
    budget = _BUDGET * size * (element * call.heads_q * call.dim_qk + key)
    # A kernel sums dq in float32. With grouped heads, so it does dk and dv, or keeps them for every head.
    key_workspace = 0 if call.heads_q == call.heads_kv else 2 * max(query, key)
    idle = Step(0, [], 0, [])
    forward, backward, copied_rows = [], [], 0
    for number in range(len(steps)):
        done, later = steps[number], [*steps[number + 1 : number + 4], idle, idle, idle]
        running, launched, fetching = later[:3] if overlaps else (idle, *later[:2])
        blocks = running.blocks + launched.blocks
        rows, keys = sum(block.rows.count for block in blocks), sum(block.keys.count for block in blocks)
        copies = [rows.count for rows in {block.rows for block in blocks} if len(rows.spans) > 1]
        copied_rows = sum(copies) or copied_rows  # the last copy is kept for a later step
        copied_keys = sum(keys.count for keys in fetching.lent if not keys.is_whole)
        both = rows * query + (keys + sum(keys.count for keys in fetching.fetched) + copied_keys) * key
        returning = sum(keys.count for keys in (*done.fetched, *done.lent)) if number else 0
        workspaces = (
            2 * query * (each.rows.count + _padding(each))
            + key_workspace * (each.keys.count + _padding(each))
            for each in launched.blocks
        )
        workspace = max(workspaces, default=size * max(query, key))  # or else the last folds' results
        forward.append(budget - both - (copied_rows + 2 * size) * query)  # with space for a float32 total
        backward.append(
            budget - both - (size + 3 * copied_rows) * query - (keys + returning) * key - workspace
        )
    return forward, backward
