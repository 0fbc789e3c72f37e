"""What strategies share: their contract, running blocks, and totalling what belongs to the queries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from attn.backends.base import BASIC_FEATURES, Backend, Forward, Gradients
from attn.execution import kernels
from attn.parallel.blocks import Block, Selector, describe
from attn.parallel.masks import Rectangle, ZigzagMask, cuts_of
from attn.parallel.merge import Total
from attn.parallel.peers import Peers
from attn.parallel.zigzag import Zigzag
from attn.spec.call import Call


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor
    seeds: Sequence[Tensor | None]  # of each block's dropout, in the order that the blocks ran


class Strategy(ABC):
    """One rank's schedule for one call. Each strategy has its own kind of `mask`, which all ranks share."""

    # Whatever is not listed is refused, as for a backend.
    features: ClassVar[frozenset[str]] = BASIC_FEATURES | {"dropout_p", "softcap", "num_splits", "sinks"}

    @abstractmethod
    def __init__(self, mask: Any, whole: Call, backend: Backend, peers: Peers) -> None: ...

    @classmethod
    @abstractmethod
    def block_calls(cls, mask: Any, whole: Call) -> list[Call]:
        """The kinds of block that any rank may run, the largest first."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Attended: ...

    @abstractmethod
    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Attended) -> Gradients: ...


class ZigzagStrategy(Strategy):
    @staticmethod
    @abstractmethod
    def all_rectangles(mask: ZigzagMask) -> Iterator[list[Rectangle]]:
        """All ranks' kernel calls."""

    @classmethod
    def block_calls(cls, mask: ZigzagMask, whole: Call) -> list[Call]:
        """Planning every sequence on every rank would be slow, so the longest stands for the rest."""
        length, width = max(zip(mask.layout.lengths, mask.layout.widths, strict=True), default=(0, 0))
        longest = mask._replace(layout=Zigzag((width,), (length,)))
        blocks = dict.fromkeys(describe(whole, rectangles) for rectangles in cls.all_rectangles(longest))
        calls = sorted(blocks, key=lambda call: -call.extent.max_q * call.extent.max_kv)
        calls = calls or [whole.fit(whole.extent, *mask.window)]
        if mask.packed and mask.ranks > 1:  # the window may cut shorter sequences in other ways
            calls += [whole.fit(calls[0].extent, *window) for window in cuts_of(mask.window)]
        return calls


class ForwardPass:
    def __init__(self, q: Tensor, v: Tensor, release: Callable[[], None] | None = None) -> None:
        self._queries = Selector(q)
        self.out = Total((*q.shape[:-1], v.shape[-1]), q, release)
        self._seeds: list[Tensor | None] = []

    def run(self, block: Block, k: Tensor, v: Tensor) -> None:
        self.add(block, self.launch(block, k, v)())

    def launch(self, block: Block, k: Tensor, v: Tensor) -> Callable[[], Forward]:
        """Cuts the block's inputs now, and leaves its kernel to the caller."""
        (q,) = self._queries(block.rows)
        return partial(_forward, block, q, k, v)

    def add(self, block: Block, result: Forward) -> None:
        out, lse, seeds = result
        self.out.add(block.rows, out, lse)
        self._seeds.append(seeds)

    def result(self) -> Attended:
        return Attended(*self.out.merged(), self._seeds)


class BackwardPass:
    """Given the merged output and LSE, a kernel's backward gives its block's share of each gradient."""

    def __init__(
        self, dout: Tensor, q: Tensor, saved: Attended, release: Callable[[], None] | None = None
    ) -> None:
        self._queries = Selector(dout, q, saved.out)
        self._lse = Selector(saved.lse, dim=-1)
        self._seeds = iter(saved.seeds)
        self.dq = Total(q.shape, q, release)

    def run(self, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.add(block, self.launch(block, k, v)())

    def launch(self, block: Block, k: Tensor, v: Tensor) -> Callable[[], Gradients]:
        """Cuts the block's inputs now, and leaves its kernel to the caller."""
        dout, q, out, lse = *self._queries(block.rows), *self._lse(block.rows)
        return partial(block.backward, dout, q, k, v, (out, lse, next(self._seeds)))

    def add(self, block: Block, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Keeps dq, and returns what belongs to the keys."""
        dq, dk, dv = gradients
        self.dq.add(block.rows, dq)
        return dk, dv


def _forward(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Forward:
    """Merging leaves out a query that sees no key, so one that has diverged must not look like it."""
    out, lse, seeds = block.forward(q, k, v)
    return out, kernels.lse_with_nan(out, lse), seeds


def pairs(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Keys and values, or their gradients, that came one after the other."""
    each = iter(tensors)
    return zip(each, each, strict=True)
