"""The load balancer of `strategy="documents"`: which rank holds which chunk of which document.

Ranks are filled one after another. Each gets the end of the costliest document that is left, and whole cheap
documents for the rest of its tokens. Where those run out, it gets the beginning of a document too.
It is plain arithmetic on the lengths, so every rank derives the same answer.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

# Costs are counted in pairs of a query and a key, under a causal mask. A pass over memory costs as much for
# each token as some hundreds of pairs do. These are rough, from the bytes that FlashAttention moves.
_QUERY = 350  # backward's passes before and after its kernel, and the tile on the diagonal
_REMOTE_QUERY = 450  # those passes again in the call on fetched keys, and the merge
_FETCHED_KEY = 130
_LENT_KEY = 250  # adding up the gradients that come back
_TILE = 128  # a chunk that fetches keys pays for whole tiles of queries
_MESSAGES = 400_000  # between two chunks, on the host
_TOKEN_SLACK = 0.014  # either side of the mean, so that counts differ by less than 3%
_COST_SLACK = 0.02
_SHORT = 4  # a document is short if a rank holds this many of its length


class Chunk(NamedTuple):
    document: int
    start: int
    stop: int


Shards: TypeAlias = tuple[tuple[Chunk, ...], ...]


def balance(lengths: tuple[int, ...], ranks: int) -> Shards:
    """Each rank's chunks, in the order of its shard."""
    # What the cuts cost is known only once they are made, so each try starts from the last one's total.
    best = tried = _Filler(lengths, ranks, None)
    for _ in range(2):
        if max(best.costs) * ranks <= (1 + _COST_SLACK) * sum(best.costs):
            break
        tried = _Filler(lengths, ranks, sum(tried.costs))
        best = min(best, tried, key=lambda each: max(each.costs))
    return tuple(_ordered(chunks, lengths) for chunks in best.shards)


def cost(start: int, stop: int, length: int) -> float:
    """Of one chunk of a document, forward and backward."""
    tokens = stop - start
    if not tokens:
        return 0
    pairs = tokens * ((start + stop) / 2 + _QUERY + (_LENT_KEY if stop < length else 0))
    return pairs + (tokens * _REMOTE_QUERY + start * (_FETCHED_KEY + -tokens % _TILE / 2) if start else 0)


class _Rest(NamedTuple):
    """What no rank holds yet of one document. These sort by the cost of their average token."""

    weight: int
    document: int
    start: int
    stop: int
    length: int  # of the whole document
    tokens: int
    cost: float

    @staticmethod
    def of(document: int, start: int, stop: int, length: int) -> _Rest:
        return _Rest(start + stop, document, start, stop, length, stop - start, cost(start, stop, length))

    def front(self, tokens: int) -> float:
        return cost(self.start, self.start + tokens, self.length)

    def back(self, tokens: int) -> float:
        return cost(self.stop - tokens, self.stop, self.length)


class _Ending(NamedTuple):
    """A way to complete a shard: tokens from the back of the costliest rest, and from the front of one."""

    back: int
    front: int = 0
    front_of: _Rest | None = None


class _Filler:
    def __init__(self, lengths: Sequence[int], ranks: int, total: float | None) -> None:
        self._pool = sorted(_Rest.of(number, 0, n, n) for number, n in enumerate(lengths) if n)
        self.shards: list[list[Chunk]] = []
        self.costs: list[float] = []
        self._chunks: Counter[int] = Counter()
        tokens = sum(lengths)
        fewest = min(tokens // ranks, -int(-tokens / ranks * (1 - _TOKEN_SLACK) // 1))
        most = max(-(-tokens // ranks), int(tokens / ranks * (1 + _TOKEN_SLACK)))
        self._short = tokens // ranks // _SHORT
        for later in reversed(range(ranks)):
            self._tokens_before = [0, *accumulate(rest.tokens for rest in self._pool)]
            self._cost_before = [0, *accumulate(rest.cost for rest in self._pool)]
            left = self._cost_before[-1]
            if total is not None:
                left = max(left, total - sum(self.costs))
            self._later, self._target = later, left / (later + 1)
            self._tokens, self._budget = tokens // (later + 1), self._target  # what this rank still lacks
            self._under = self._tokens - max(fewest, tokens - later * most)
            self._over = min(most, tokens - later * fewest) - self._tokens
            self.shards.append([])
            while self._pool and not self._fill():
                pass
            self.costs.append(self._target - self._budget)
            tokens -= sum(chunk.stop - chunk.start for chunk in self.shards[-1])

    def _fill(self) -> bool:
        """Takes the costliest rest whole, or else completes the shard and returns True."""
        costly = self._pool[-1]
        if not self._later or self._fits_whole(costly):
            self._take(costly, costly.start, costly.stop)
            return False
        self._take_cheap(costly)
        ending = min(self._endings(costly), key=lambda each: self._harm(costly, each), default=None)
        if ending is None:
            self._take(costly, costly.start, costly.stop)
            return False
        back, front, other = ending
        remainder = self._take(costly, costly.stop - back, costly.stop)
        if other is not None:
            self._take(remainder if other is costly else other, other.start, other.start + front)
        return True

    def _fits_whole(self, costly: _Rest) -> bool:
        if costly.tokens > self._tokens + self._over:
            return False
        tokens = max(self._tokens - costly.tokens, 0)
        count = min(bisect_right(self._tokens_before, tokens), len(self._pool)) - 1
        cheapest = self._cost_before[count] + self._pool[count].front(tokens - self._tokens_before[count])
        return costly.cost + cheapest <= self._budget + _COST_SLACK * self._target + self._cut(costly)

    def _take_cheap(self, costly: _Rest) -> None:
        """Whole rests, for as long as the back of `costly` would else be too much."""

        def helps(rest: _Rest, tokens: int, budget: float) -> bool:
            tokens -= rest.tokens
            if rest is costly or tokens < -self._over:
                return False
            room = max(tokens + self._over, 0)
            return (
                room > costly.tokens or rest.cost + costly.back(room) >= budget - _COST_SLACK * self._target
            )

        # The cheapest would do. Taking the largest of those first keeps small ones for the later ranks' gaps.
        count, tokens, budget = 0, self._tokens, self._budget
        while helps(rest := self._pool[count], tokens, budget):
            count, tokens, budget = count + 1, tokens - rest.tokens, budget - rest.cost
        for rest in self._pool[count::-1]:
            if helps(rest, self._tokens, self._budget):
                self._take(rest, rest.start, rest.stop)

    def _endings(self, costly: _Rest) -> Iterator[_Ending]:
        tokens = max(self._tokens, 0)
        fewest, most = max(self._tokens - self._under, 0), min(self._tokens + self._over, costly.tokens)
        for back in dict.fromkeys((tokens, fewest, most, most // _TILE * _TILE)):
            if fewest <= back <= most:
                yield _Ending(back)
        cheapest = self._pool[0]
        long = next((rest for rest in self._pool if rest.length > self._short), cheapest)
        for other in dict.fromkeys((cheapest, long, costly)):
            if other is costly and tokens >= costly.tokens:
                continue
            low, high = max(tokens - other.tokens, 0), min(tokens - 1, costly.tokens)
            if low > high:
                continue
            # The cost is linear in where the tokens are divided between a front and a back.
            at_low, at_high = (costly.back(back) + other.front(tokens - back) for back in (low, high))
            share = (self._budget - at_low) / (at_high - at_low) if at_high > at_low else 0.5
            exact = int(low + (high - low) * min(max(share, 0), 1))
            below = exact // _TILE * _TILE
            for back in dict.fromkeys((below, below + _TILE, exact)):
                if low <= back <= high:
                    yield _Ending(back, tokens - back, other)

    def _harm(self, costly: _Rest, ending: _Ending) -> float:
        """What an ending may add to the slowest rank's cost."""
        back, front, other = ending
        excess = costly.back(back) + (other.front(front) if other else 0) - self._budget
        harm = max(excess, -excess / self._later) + abs(excess) / 8
        for rest, tokens in ((costly, back), (other, front)):
            if rest is not None and 0 < tokens < rest.tokens:
                harm += self._cut(rest)
        return harm

    def _cut(self, rest: _Rest) -> float:
        """A further chunk exchanges messages with each of the document's others."""
        return _MESSAGES * (1 + self._chunks[rest.document]) + self._target * (rest.length <= self._short)

    def _take(self, rest: _Rest, start: int, stop: int) -> _Rest:
        """Gives this rank one end of `rest`, and returns what remains of it."""
        if start == stop:
            return rest
        self.shards[-1].append(Chunk(rest.document, start, stop))
        self._tokens -= stop - start
        self._budget -= cost(start, stop, rest.length)
        self._chunks[rest.document] += 1
        del self._pool[bisect_left(self._pool, rest)]
        if stop - start == rest.tokens:
            return rest
        bounds = (stop, rest.stop) if start == rest.start else (rest.start, start)
        insort(self._pool, remainder := _Rest.of(rest.document, *bounds, rest.length))
        return remainder


def _ordered(chunks: Iterable[Chunk], lengths: Sequence[int]) -> tuple[Chunk, ...]:
    """Queries that need earlier keys come together, so that a kernel takes them without a copy."""
    documents: dict[int, list[Chunk]] = {}
    for chunk in sorted(chunks):
        own = documents.setdefault(chunk.document, [])
        own.append(own.pop()._replace(stop=chunk.stop) if own and own[-1].stop == chunk.start else chunk)

    def place(own: list[Chunk]) -> int:
        if own[-1].start:
            return 1 if own[0].start else 0
        return 2 if own[0].stop < lengths[own[0].document] else 3

    return tuple(chunk for own in sorted(documents.values(), key=place) for chunk in own)
