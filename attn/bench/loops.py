"""Loops that people really run, where lengths or caches change from step to step."""

from __future__ import annotations

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

import attn
from attn.bench import checking, direct
from attn.bench.records import AUTOMATIC, BUNDLED_FLASH, LOOP_NAMES

Results: TypeAlias = Sequence[Tensor]
_LAYERS, _DIM = 32, 128


class Loop(ABC):
    """A contender is a function of the round's number. Round 0 is checked, and the later ones are timed."""

    training: ClassVar[bool] = False
    steps: ClassVar[int]  # in a round
    by_mean: ClassVar[bool] = False  # and not the median, which would hide the cost of a new shape
    cache_bytes: int | None = None

    def __init__(self, device: torch.device, seed: int, rounds: int) -> None:
        self.device, self.random, self.rounds = device, random.Random(seed), rounds + 1
        self._generator = torch.Generator(device).manual_seed(seed)
        self.flash = direct.flash_libraries(device)
        self.prepare()

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        """What makes each, since making one may fail."""

    @abstractmethod
    def expected(self) -> list[Tensor]:
        """Of round 0's last step."""

    def comparable(self, results: Results) -> Results:
        return results

    def scaled(self, size: int) -> int:
        """A CPU only tries the loop."""
        return size if self.device.type == "cuda" else max(1, size // 128)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.bfloat16)

    def integers(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class NewLengths(Loop):
    """Causal training, with a length of its own in every step."""

    training, steps, by_mean = True, 16, True

    def prepare(self) -> None:
        low, high = self.scaled(600), self.scaled(3000)
        self._lengths = [
            [self.random.randint(low, high) for _ in range(self.steps)] for _ in range(self.rounds)
        ]
        self._lengths[0] = [high]  # so that the allocator has grown before anyone is timed
        self._batch = self.scaled(8)
        self._tokens = [self.randn(self._batch * high, 16, _DIM) for _ in range(4)]

    def _inputs(self, length: int) -> list[Tensor]:
        return [x[: self._batch * length].unflatten(0, (self._batch, length)) for x in self._tokens]

    def _train(self, forward: Callable[..., Tensor], number: int) -> Results:
        for length in self._lengths[number]:
            results = direct.with_gradients(forward, *self._inputs(length))
        return results

    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        made: dict[str, Any] = {AUTOMATIC: lambda: partial(self._train, partial(attn.attention, causal=True))}
        for name in dict.fromkeys([*self.flash, BUNDLED_FLASH]):
            made[name] = lambda name=name: partial(self._train, direct.dense_causal(name))
        return made

    def expected(self) -> list[Tensor]:
        return checking.of_sequences(zip(*self._inputs(self._lengths[0][-1]), strict=True), causal=True)


class Decoding(Loop):
    """One token for each row of a ragged cache, through every layer. The lengths grow in place."""

    steps = 2

    def prepare(self) -> None:
        batch, room = max(2, self.scaled(32)), self.scaled(8192)
        self._q = self.randn(batch, 1, 32, _DIM)
        self._k, self._v = self.randn(batch, room, 8, _DIM), self.randn(batch, room, 8, _DIM)
        self.cache_bytes = self._k.nbytes + self._v.nbytes
        drawn = [
            [self.random.randint(room // 2, room - self.steps) for _ in range(batch)]
            for _ in range(self.rounds)
        ]
        self._drawn = self.integers(drawn)

    def _decode(self, name: str) -> Callable[[int], Results]:
        lengths = self._drawn[0].clone()
        layer = self.layer(name, lengths)

        def through_layers() -> Tensor:
            for _ in range(_LAYERS):
                out = layer()
            return out

        step = self.launcher(through_layers)

        def run(number: int) -> Results:
            lengths.copy_(self._drawn[number])
            for _ in range(self.steps):
                lengths.add_(1)
                out = step()
            return (out,)

        return run

    def layer(self, name: str, lengths: Tensor) -> Callable[[], Tensor]:
        return direct.over_cache(name, self._q, self._k, self._v, lengths)

    def launcher(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        return {name: partial(self._decode, name) for name in (AUTOMATIC, *self.flash)}

    def expected(self) -> list[Tensor]:
        rows = zip(self._q, self._k, self._v, (self._drawn[0] + self.steps).tolist(), strict=True)
        return checking.of_sequences(((q, k[:used], v[:used], None) for q, k, v, used in rows), causal=False)


class DecodingInGraph(Decoding):
    def launcher(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            raise direct.Declined("a CUDA graph needs a GPU")
        self.cache_bytes = None  # a replay allocates nothing
        step()  # builds the kernels
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()

        def replay(step: object = step) -> Tensor:  # the graph reads tensors that only `step` keeps alive
            graph.replay()
            return out

        return replay


class PagedDecoding(Decoding):
    """The same cache in shuffled pages of 256, the smallest that every library takes."""

    def prepare(self) -> None:
        super().prepare()
        pages = [x.view(-1, self.scaled(256), *x.shape[2:]) for x in (self._k, self._v)]
        places = self.integers(self.random.sample(range(len(pages[0])), len(pages[0])))
        self._pages = [x[places.argsort()] for x in pages]
        self._table = places.view(len(self._q), -1)

    def layer(self, name: str, lengths: Tensor) -> Callable[[], Tensor]:
        k, v = self._pages
        return direct.over_pages(name, self._q, k, v, lengths, self._table)


class RawOffsets(Loop):
    """Layers of a projection and a packed call, all given the same offsets and longest length."""

    steps = 2

    def prepare(self) -> None:
        tokens, heads = self.scaled(4096), max(2, self.scaled(16))
        self._x, self._weight = self.randn(tokens, heads * _DIM), self.randn(3 * heads * _DIM, heads * _DIM)
        self._weight /= (heads * _DIM) ** 0.5
        cuts = [sorted(self.random.sample(range(1, tokens), 5)) for _ in range(self.rounds * self.steps)]
        self._batches = [[0, *each, tokens] for each in cuts]
        self._offsets = [self.integers(each) for each in self._batches]

    def _project(self) -> Sequence[Tensor]:
        return torch.nn.functional.linear(self._x, self._weight).view(len(self._x), 3, -1, _DIM).unbind(1)

    def _infer(self, varlen: Callable[..., Tensor], number: int) -> Results:
        for batch in range(number * self.steps, (number + 1) * self.steps):
            cu = self._offsets[batch].clone()
            longest = max(stop - start for start, stop in itertools.pairwise(self._batches[batch]))
            for _ in range(_LAYERS):
                out = varlen(*self._project(), cu, longest)
        return (out,)

    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        def make(name: str) -> Callable[[int], Results]:
            return partial(self._infer, direct.packed_causal(name))

        return {name: partial(make, name) for name in (AUTOMATIC, *self.flash)}

    def expected(self) -> list[Tensor]:
        q, k, v = self._project()
        spans = itertools.pairwise(self._batches[self.steps - 1])
        return checking.of_sequences(((q[a:b], k[a:b], v[a:b], None) for a, b in spans), causal=True)


class RightPadding(Loop):
    """Causal training on a padded batch. A step is a few layers, which share what is made of its lengths."""

    training, steps = True, 1
    _layers = 4

    def prepare(self) -> None:
        batch, room = max(2, self.scaled(8)), self.scaled(4096)
        self._lengths = [
            [self.random.randint(room // 4, room) for _ in range(batch)] for _ in range(self.rounds)
        ]
        *self._qkv, self._dout = (self.randn(batch, room, 16, _DIM) for _ in range(4))
        self._real = torch.arange(room, device=self.device) < self.integers(self._lengths[0])[:, None]
        self._dout *= self._real[..., None, None]  # as a loss leaves it; only round 0's results are looked at

    def _train(self, for_lengths: direct.PaddedWay, number: int) -> Results:
        layer = for_lengths(self._lengths[number], *self._qkv, self._dout)
        for _ in range(self._layers):
            results = layer()
        return results

    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        ways = direct.padded_ways(self.flash, self.device)
        return {name: partial(partial, self._train, way) for name, way in ways.items()}

    def expected(self) -> list[Tensor]:
        rows = zip(*self._qkv, self._dout, self._lengths[0], strict=True)
        return checking.of_sequences(
            ((q[:n], k[:n], v[:n], dout[:n]) for q, k, v, dout, n in rows), causal=True
        )

    def comparable(self, results: Results) -> Results:
        return [x[self._real] for x in results]


class TinyCpuCall(Loop):
    """So small that only the cost of calling shows. It runs on the CPU, whatever the device."""

    steps = 200

    def prepare(self) -> None:
        self._qkv = [self.randn(1, 8, 2, 16).to("cpu", torch.float32) for _ in range(3)]

    def _repeat(self, forward: Callable[..., Tensor], number: int) -> Results:
        for _ in range(self.steps):
            out = forward(*self._qkv)
        return (out,)

    def contenders(self) -> dict[str, Callable[[], Callable[[int], Results]]]:
        return {
            AUTOMATIC: lambda: partial(self._repeat, partial(attn.attention, causal=True)),
            BUNDLED_FLASH: lambda: partial(self._repeat, partial(direct.sdpa, causal=True, grouped=False)),
        }

    def expected(self) -> list[Tensor]:
        q, k, v = self._qkv
        return checking.of_sequences([(q[0], k[0], v[0], None)], causal=True)


_KINDS = (NewLengths, Decoding, DecodingInGraph, PagedDecoding, RawOffsets, RightPadding, TinyCpuCall)
LOOPS: dict[str, type[Loop]] = dict(zip(LOOP_NAMES, _KINDS, strict=True))
