"""`strategy="documents"`: a rank attends to its own keys in one call, and to fetched keys in another.

Only a window needs more calls. Keys and values are received straight into the place where the kernel reads
them, and the second call's few rows are folded into the first one's results in place.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.execution import kernels
from attn.parallel.balancer import balance
from attn.parallel.blocks import BlockMaker, coalesced
from attn.parallel.masks import Rectangle, Window, cuts_of, join_neighbours, visible
from attn.parallel.peers import Message, Peers, Pending
from attn.parallel.scatter import Scatter
from attn.parallel.strategy import Attended, Strategy
from attn.parallel.streams import SideStream
from attn.parallel.zigzag import indices, moved, read
from attn.spec.call import Call, Extent
from attn.spec.lengths import Packing
from attn.spec.operands import Operands

# The call on fetched keys goes first once they are here, so the other hides their gradients' way back.
_URGENT = -1


def lengths_of(packing: Packing) -> tuple[int, ...]:
    lengths, starts = read(packing)
    if starts:
        raise ValueError(
            "strategy='documents' needs no padding, and takes no starts: pack the tokens tightly"
        )
    return lengths


@functools.lru_cache(maxsize=32)
def _spans(lengths: tuple[int, ...], ranks: int) -> list[list[range]]:
    """Each rank's tokens, counted through the whole batch."""
    starts = [0, *accumulate(lengths)]
    return [
        [range(starts[document] + start, starts[document] + stop) for document, start, stop in shard]
        for shard in balance(lengths, ranks)
    ]


def check_shard(lengths: tuple[int, ...], ranks: int, rank: int, tokens: int, name: str) -> None:
    held = sum(map(len, _spans(lengths, ranks)[rank]))
    if tokens != held:
        raise ValueError(
            f"the documents hold {sum(lengths)} tokens, of which rank {rank} has {held}, but {name} has "
            f"{tokens}. Pass the offsets of the whole documents, and a shard made with them"
        )


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # autograd saves these, perhaps long after they were cached
def tokens_of(lengths: tuple[int, ...], ranks: int, rank: int, device: torch.device) -> Tensor:
    return indices(_spans(lengths, ranks)[rank]).to(device)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def places_of(lengths: tuple[int, ...], ranks: int, device: torch.device) -> tuple[Tensor, int]:
    """Where each token lies if all shards are padded to the widest and laid end to end, and that width."""
    shards = _spans(lengths, ranks)
    widest = max(sum(map(len, shard)) for shard in shards)
    placed = [
        (span.start, range(start, start + len(span)))
        for rank, shard in enumerate(shards)
        for span, start in zip(shard, accumulate(map(len, shard), initial=rank * widest), strict=False)
    ]
    return indices(place for _, place in sorted(placed, key=lambda each: each[0])).to(device), widest


class Held(NamedTuple):
    """Some positions in a document, and who holds them."""

    positions: range
    rank: int
    shift: int  # what to add to a position to find it in that rank's shard

    @property
    def in_shard(self) -> range:
        return moved(self.positions, self.shift)


class DocumentMask(NamedTuple):
    """A window over whole documents. Plain arithmetic on ranges."""

    lengths: tuple[int, ...]
    window: Window
    ranks: int

    @property
    def is_seamless(self) -> bool:
        """A gap between two chunks on one rank makes no difference to what they see of each other."""
        return self.window[0] is None and not self.window[1]

    def local(self, rank: int) -> list[Rectangle]:
        """The sequences of the call on a rank's own keys, which cover its shard in order."""
        sizes: list[int] = []
        last = None
        for document, start, stop in balance(self.lengths, self.ranks)[rank]:
            sizes.append(stop - start + (sizes.pop() if document == last and self.is_seamless else 0))
            last = document
        spans = (range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True))
        return [Rectangle(span, span, self.window) for span in spans]

    def fetches(self) -> Iterator[list[tuple[list[Held], list[Held]]]]:
        """For each rank, and each document that it holds only part of: its chunks, and the keys they lack."""
        chunks: dict[int, list[Held]] = {}
        own: list[dict[int, list[Held]]] = [{} for _ in range(self.ranks)]
        for rank, shard in enumerate(balance(self.lengths, self.ranks)):
            place = 0
            for document, start, stop in shard:
                if stop - start < self.lengths[document]:
                    held = Held(range(start, stop), rank, place - start)
                    chunks.setdefault(document, []).append(held)
                    own[rank].setdefault(document, []).append(held)
                place += stop - start
        for each in chunks.values():
            each.sort(key=lambda held: held.positions.start)
        for documents in own:
            yield [
                (held, list(self._lacking(held, chunks[document]))) for document, held in documents.items()
            ]

    def remote(self, fetches: Sequence[tuple[list[Held], list[Held]]]) -> list[list[Rectangle]]:
        """One rank's calls on the keys that it fetches, those being counted as they lie end to end."""
        calls: dict[Window, list[Rectangle]] = {}
        place = 0
        for own, lacking in fetches:
            rectangles = []
            for keys in coalesced(held.positions for held in lacking):
                for rows, _, shift in own:
                    for side in self._sides(rows, keys):
                        found = visible(rows, side, self.window, packed=True)
                        rectangles += [each.at(shift, place - keys.start) for each in found]
                place += len(keys)
            for rectangle in join_neighbours(rectangles):
                calls.setdefault(rectangle.window, []).append(rectangle)
        return list(calls.values())

    def _lacking(self, own: list[Held], chunks: list[Held]) -> Iterator[Held]:
        seamless = self.is_seamless
        for chunk in chunks:
            if seamless and chunk.rank == own[0].rank:
                continue
            seen = (side for held in own for side in self._sides(held.positions, chunk.positions))
            runs: list[range] = []
            for side in sorted(seen, key=lambda side: side.start):
                if runs and side.start <= runs[-1].stop:
                    runs[-1] = range(runs[-1].start, max(runs[-1].stop, side.stop))
                else:
                    runs.append(side)
            for run in runs:
                yield Held(run, chunk.rank, chunk.shift)

    def _sides(self, rows: range, keys: range) -> list[range]:
        """Those of `keys` that `rows` see before themselves, and after."""
        left, right = self.window
        start = keys.start if left is None else max(keys.start, rows.start - left)
        stop = keys.stop if right is None else min(keys.stop, rows.stop + right)
        sides = range(start, min(keys.stop, rows.start)), range(max(keys.start, rows.stop), stop)
        return [side for side in sides if side]


class _Messages:
    """Runs of tokens that lie end to end in one tensor, each with the rank at its far end."""

    def __init__(self, runs: Sequence[tuple[int, range]]) -> None:
        self.peers, self._sizes = [peer for peer, _ in runs], [len(span) for _, span in runs]
        self.tokens = sum(self._sizes)

    def of(self, *tensors: Tensor) -> list[Message]:
        return [
            each for x in tensors for each in zip(self.peers, x.split_with_sizes(self._sizes), strict=True)
        ]


class Documents(Strategy):
    def __init__(self, mask: DocumentMask, call: Call, rank: int) -> None:
        fetches = list(mask.fetches())
        fetched = [(held.rank, held.in_shard) for _, lacking in fetches[rank] for held in lacking]
        lent = [
            (target, held.in_shard)
            for target, documents in enumerate(fetches)
            for _, lacking in documents
            for held in lacking
            if held.rank == rank
        ]
        self._fetched, self._lent = _Messages(fetched), _Messages(lent)
        self._exchanges = bool(fetched or lent)

        local = mask.local(rank) or [Rectangle(range(0), range(0), mask.window)]
        size = local[-1].rows.stop
        self.local = BlockMaker(call, size, size).block(local)
        maker = BlockMaker(call, size, self._fetched.tokens)
        self.remote = [maker.block(rectangles) for rectangles in mask.remote(fetches[rank])]

        self._to_fetched = None  # unless the blocks' gradients already lie as the fetched keys do
        if self.remote:
            self._to_queries = Scatter(
                [span for each in self.remote for span in each.rows.spans], call.device
            )
            if len(self.remote) > 1 or not self.remote[0].keys.is_whole:
                spans = [span for each in self.remote for span in each.keys.spans]
                self._to_fetched = Scatter(spans, call.device)
        if lent:
            self._to_keys = Scatter([span for _, span in lent], call.device)
            first, stop = min(span.start for _, span in lent), max(span.stop for _, span in lent)
            self._outgoing = slice(first, stop)
            self._sends = [(peer, slice(span.start - first, span.stop - first)) for peer, span in lent]

    @staticmethod
    def block_calls(mask: DocumentMask, whole: Call) -> list[Call]:
        """Bounds on any rank's calls, the largest first."""
        longest = whole.extent.max_q
        rows = min(longest, max(sum(map(len, shard)) for shard in _spans(mask.lengths, mask.ranks)))
        calls = [whole.fit(Extent.of_lengths([rows], [rows]), *mask.window)]
        if sum(map(len, balance(mask.lengths, mask.ranks))) > sum(map(bool, mask.lengths)):
            unmasked, *masked = cuts_of(mask.window)
            calls.insert(0, whole.fit(Extent.of_lengths([rows, rows], [longest, 1]), *unmasked))
            calls += [whole.fit(Extent.of_lengths([rows], [longest]), *window) for window in masked]
        return calls

    def forward(self, backend: Backend, peers: Peers, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        fetched, arriving = self._fetch(peers, k, v)
        if not self.remote:
            out, lse, seeds = kernels.forward(backend, Operands(q, k, v), *self.local[2:])
            arriving()
            return Attended(out, lse, [seeds])
        side = SideStream(q.device, priority=_URGENT)
        side.follow()
        try:
            out, lse, seeds = kernels.forward(backend, Operands(q, k, v), *self.local[2:])
            with side.current:
                arriving()
                results = [
                    kernels.forward(backend, Operands(rows.take(q), *map(keys.take, fetched)), call, offsets)
                    for rows, keys, call, offsets in self.remote
                ]
        finally:
            side.join()
        outs, lses, more_seeds = zip(*results, strict=True)
        out = out.contiguous()
        lse = self._to_queries.merge_(out, lse, _cat(outs), _cat(lses, 1))
        side.follow()
        return Attended(out, lse, [seeds, *more_seeds])

    def backward(
        self, backend: Backend, peers: Peers, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended
    ) -> Gradients:
        out, lse, (seeds, *more_seeds) = saved
        if not self._exchanges:
            return kernels.backward(backend, dout, Operands(q, k, v), (out, lse, seeds), *self.local[2:])
        fetched, arriving = self._fetch(peers, k, v)  # again, or every layer would hold them
        side = SideStream(q.device, priority=_URGENT)
        side.follow()
        try:
            local = kernels.backward(backend, dout, Operands(q, k, v), (out, lse, seeds), *self.local[2:])
            with side.current:
                arriving()
                results = [
                    kernels.backward(
                        backend,
                        rows.take(dout),
                        Operands(rows.take(q), *map(keys.take, fetched)),
                        (rows.take(out), rows.take(lse, -1), its_seeds),
                        call,
                        offsets,
                    )
                    for (rows, keys, call, offsets), its_seeds in zip(self.remote, more_seeds, strict=True)
                ]
                returned = self._return(peers, results, k, v)
        finally:
            side.join()
        dq, dk, dv = (x.contiguous() for x in local)
        if results:
            self._to_queries.add_((dq, _cat([each[0] for each in results])))
        if returned:
            self._to_keys.add_((dk, returned[0]), (dv, returned[1]))
        side.follow()
        return dq, dk, dv

    def _fetch(self, peers: Peers, k: Tensor, v: Tensor) -> tuple[Sequence[Tensor], Pending]:
        """A key and its value travel side by side, which halves the messages that the host must post."""
        sends: list[Message] = []
        if self._lent.tokens:
            outgoing = torch.cat((k[self._outgoing], v[self._outgoing]), -1).contiguous()
            sends = [(peer, outgoing[tokens]) for peer, tokens in self._sends]
        if not self._fetched.tokens:
            return (), peers.exchange(sends, [])
        dims = k.shape[2], v.shape[2]
        incoming = peers.buffer((self._fetched.tokens, k.shape[1], sum(dims)), k)
        return incoming.split_with_sizes(dims, -1), peers.exchange(sends, self._fetched.of(incoming))

    def _return(self, peers: Peers, results: list[Gradients], k: Tensor, v: Tensor) -> list[Tensor]:
        """Sends back the gradients of fetched keys and values, and waits for those of the lent ones."""
        sent = [_cat([each[place] for each in results]).contiguous() for place in (1, 2) if results]
        if self._to_fetched is not None:
            parts, sent = sent, [x.new_zeros(self._fetched.tokens, *x.shape[1:]) for x in sent]
            self._to_fetched.add_(*zip(sent, parts, strict=True))
        tokens = self._lent.tokens
        returned = [peers.buffer((tokens, *x.shape[1:]), x) for x in (k, v) if tokens]
        peers.exchange(self._fetched.of(*sent), self._lent.of(*returned))()
        return returned


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
