"""`strategy="documents"`: a rank attends to its own keys in one call, and to fetched keys in another.

Only a window needs more calls. Keys and values are received straight into the place where the kernel reads
them, and the second call's few rows are folded into the first one's results in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Backend, Gradients
from attn.parallel.balancer import Shards, balance
from attn.parallel.blocks import BlockMaker, Selection, coalesced
from attn.parallel.masks import Rectangle, Window, cuts_of, join_neighbours, visible
from attn.parallel.peers import Message, Peers, Pending
from attn.parallel.scatter import Scatter
from attn.parallel.sharding import Layout
from attn.parallel.strategy import Attended, Strategy
from attn.parallel.streams import SideStream
from attn.parallel.zigzag import moved, read
from attn.spec.call import Call, Extent
from attn.spec.lengths import Packing

# The call on fetched keys goes first once they are here, so the other hides their gradients' way back.
_URGENT = -1


def lengths_of(packing: Packing) -> tuple[int, ...]:
    lengths, starts = read(packing)
    if starts:
        raise ValueError(
            "strategy='documents' needs no padding, and takes no starts: pack the tokens tightly"
        )
    return lengths


class Deal(Layout):
    def __init__(self, lengths: tuple[int, ...], ranks: int) -> None:
        self.lengths, self.chunks = lengths, balance(lengths, ranks)
        starts = [0, *accumulate(lengths)]
        spans = [
            [moved(range(start, stop), starts[document]) for document, start, stop in shard]
            for shard in self.chunks
        ]
        super().__init__(spans)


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
    shards: Shards
    window: Window

    @property
    def digest(self) -> int:
        return hash(self.lengths)

    @property
    def is_seamless(self) -> bool:
        """A gap between two chunks on one rank makes no difference to what they see of each other."""
        return self.window[0] is None and not self.window[1]

    def local(self, rank: int) -> list[Rectangle]:
        """The sequences of the call on a rank's own keys, which cover its shard in order."""
        sizes: list[int] = []
        last = None
        for document, start, stop in self.shards[rank]:
            sizes.append(stop - start + (sizes.pop() if document == last and self.is_seamless else 0))
            last = document
        spans = (range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True))
        return [Rectangle(span, span, self.window) for span in spans]

    def fetches(self) -> Iterator[list[tuple[list[Held], list[Held]]]]:
        """For each rank, and each document that it holds only part of: its chunks, and the keys they lack."""
        chunks: dict[int, list[Held]] = {}
        own: list[dict[int, list[Held]]] = [{} for _ in self.shards]
        for rank, shard in enumerate(self.shards):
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


class Documents(Strategy):
    def __init__(self, mask: DocumentMask, call: Call, backend: Backend, peers: Peers) -> None:
        self._peers, rank = peers, peers.rank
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

        local = mask.local(rank) or [Rectangle(range(0), range(0), mask.window)]
        size = local[-1].rows.stop
        self._local = BlockMaker(backend, call, size, size).block(local)
        maker = BlockMaker(backend, call, size, self._fetched.tokens)
        self._remote = remote = [maker.block(rectangles) for rectangles in mask.remote(fetches[rank])]

        scatter = partial(Scatter, dtype=call.dtype, device=call.device)
        self._to_fetched = None  # unless the blocks' gradients already lie as the fetched keys do
        if remote:
            self._to_queries = scatter([span for each in remote for span in each.rows.spans])
            if len(remote) > 1 or not remote[0].keys.is_whole:
                self._to_fetched = scatter([span for each in remote for span in each.keys.spans])
        if lent:
            self._to_keys = scatter([span for _, span in lent])
            first, stop = min(span.start for _, span in lent), max(span.stop for _, span in lent)
            self._outgoing = Selection([range(first, stop)], size, call.device)
            self._sends = [(peer, moved(span, -first)) for peer, span in lent]
            # Several ranks may want the same tokens, and one view serves them all.
            self._views = {span: Selection([span], stop - first, call.device) for _, span in self._sends}

    @classmethod
    def block_calls(cls, mask: DocumentMask, whole: Call) -> list[Call]:
        longest = whole.extent.max_q
        rows = min(longest, max(sum(stop - start for _, start, stop in shard) for shard in mask.shards))
        calls = [whole.fit(Extent.of_lengths([rows], [rows]), *mask.window)]
        if sum(map(len, mask.shards)) > sum(map(bool, mask.lengths)):
            unmasked, *masked = cuts_of(mask.window)
            calls.insert(0, whole.fit(Extent.of_lengths([rows, rows], [longest, 1]), *unmasked))
            calls += [whole.fit(Extent.of_lengths([rows], [longest]), *window) for window in masked]
        return calls

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        fetched, arriving = self._fetch(k, v)
        if not self._remote:
            out, lse, seeds = self._local.forward(q, k, v)
            arriving()
            return Attended(out, lse, [seeds])
        side = SideStream(q.device, priority=_URGENT)
        side.follow()
        try:
            out, lse, seeds = self._local.forward(q, k, v)
            with side.current:
                arriving()
                results = [
                    block.forward(block.rows.take(q), *map(block.keys.take, fetched))
                    for block in self._remote
                ]
        finally:
            side.join()
        outs, lses, more_seeds = zip(*results, strict=True)
        out, lse = out.contiguous(), lse.contiguous()
        self._to_queries.merge_(out, lse, _cat(outs), _cat(lses, 1))
        side.follow()
        return Attended(out, lse, [seeds, *more_seeds])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended) -> Gradients:
        out, lse, (seeds, *more_seeds) = saved
        if not (self._remote or self._lent.tokens):
            return self._local.backward(dout, q, k, v, (out, lse, seeds))
        fetched, arriving = self._fetch(k, v)  # again, or every layer would hold them
        side = SideStream(q.device, priority=_URGENT)
        side.follow()
        try:
            dq, dk, dv = self._local.backward(dout, q, k, v, (out, lse, seeds))
            with side.current:
                arriving()
                results = []
                for block, its_seeds in zip(self._remote, more_seeds, strict=True):
                    rows, (its_k, its_v) = block.rows, map(block.keys.take, fetched)
                    its_saved = rows.take(out), rows.take(lse, -1), its_seeds
                    results.append(block.backward(rows.take(dout), rows.take(q), its_k, its_v, its_saved))
                returned = self._return(results, k, v)
        finally:
            side.join()
        dq, dk, dv = dq.contiguous(), dk.contiguous(), dv.contiguous()
        if results:
            self._to_queries.add_((dq, _cat([each[0] for each in results])))
        if returned:
            self._to_keys.add_((dk, returned[0]), (dv, returned[1]))
        side.follow()
        return dq, dk, dv

    def _fetch(self, k: Tensor, v: Tensor) -> tuple[Sequence[Tensor], Pending]:
        """A key and its value travel side by side, which halves the messages that the host must post."""
        sends: list[Message] = []
        if self._lent.tokens:
            outgoing = torch.cat((self._outgoing.take(k), self._outgoing.take(v)), -1).contiguous()
            views = {span: selection.take(outgoing) for span, selection in self._views.items()}
            sends = [(peer, views[span]) for peer, span in self._sends]
        if not self._remote:
            return (), self._peers.exchange(sends, [])
        (_, heads, dim_k), dim_v = k.shape, v.shape[2]
        incoming = self._peers.buffer((self._fetched.tokens, heads, dim_k + dim_v), k)
        arriving = self._peers.exchange(sends, self._fetched.of(incoming))
        return incoming.split_with_sizes((dim_k, dim_v), -1), arriving

    def _return(self, results: list[Gradients], k: Tensor, v: Tensor) -> list[Tensor]:
        """Sends back the gradients of fetched keys and values, and waits for those of the lent ones."""
        sent = [_cat([each[place] for each in results]).contiguous() for place in (1, 2) if results]
        if self._to_fetched is not None:
            parts, sent = sent, [x.new_zeros(self._fetched.tokens, *x.shape[1:]) for x in sent]
            self._to_fetched.add_(*zip(sent, parts, strict=True))
        tokens = self._lent.tokens
        returned = [self._peers.buffer((tokens, *x.shape[1:]), x) for x in (k, v) if tokens]
        self._peers.exchange(self._fetched.of(*sent), self._lent.of(*returned))()
        return returned


class _Messages:
    """Runs of tokens that lie end to end in one tensor, each with the rank at its far end."""

    def __init__(self, runs: Sequence[tuple[int, range]]) -> None:
        self._peers, self._sizes = [peer for peer, _ in runs], [len(span) for _, span in runs]
        self.tokens = sum(self._sizes)

    def of(self, *tensors: Tensor) -> list[Message]:
        messages: list[Message] = []
        for x in tensors:
            parts = [x] if len(self._sizes) == 1 else x.split_with_sizes(self._sizes)
            messages += zip(self._peers, parts, strict=True)
        return messages


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
