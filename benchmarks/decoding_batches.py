"""The batches of decoding_speed.py, drawn from a seed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

# Query heads, key heads, and their dimension.
MODELS = {
    "Llama-3-8B": (32, 8, 128),
    "Llama-2-7B": (32, 32, 128),
    "Qwen2.5-7B": (28, 4, 128),
    "gpt-oss-20b": (64, 8, 64),
    "StarCoder": (48, 1, 128),
}
SPREADS = ("even", "log-normal", "one long row")
MOST_CACHE_BYTES = 8 * 2**30
_LONGEST = 131072
_ROOM_STEP = 256  # The rows' room is a whole number of the largest pages.


class Batch(NamedTuple):
    model: str
    spread: str
    lengths: tuple[int, ...]
    queries: int
    page_size: int  # 0 for a dense cache

    @property
    def room(self) -> int:
        return math.ceil(max(self.lengths) / _ROOM_STEP) * _ROOM_STEP

    @property
    def token_bytes(self) -> int:
        """Of keys and values, in 16 bits."""
        _, key_heads, dim = MODELS[self.model]
        return 4 * key_heads * dim

    @property
    def live_bytes(self) -> int:
        return sum(self.lengths) * self.token_bytes

    @property
    def cache_rows(self) -> tuple[int, int]:
        """The first two axes of k and v."""
        if self.page_size:
            return sum(math.ceil(length / self.page_size) for length in self.lengths), self.page_size
        return len(self.lengths), self.room

    @property
    def cache_bytes(self) -> int:
        return math.prod(self.cache_rows) * self.token_bytes

    def __str__(self) -> str:
        layout = f"pages of {self.page_size}" if self.page_size else "dense"
        rows = f"{len(self.lengths)} x {self.queries} queries"
        return f"{self.model}, {layout}, {rows}, {self.spread} to {max(self.lengths)}"


def draw(seed: int, repeats: int, queries: int) -> Iterator[Batch]:
    """So many of each model, spread and layout."""
    chance = random.Random(seed)
    for _, model, spread, is_paged in itertools.product(range(repeats), MODELS, SPREADS, (False, True)):
        page_size = chance.choice((16, 256)) * is_paged
        while True:
            batch = Batch(model, spread, _lengths(chance, spread), queries, page_size)
            if batch.cache_bytes <= MOST_CACHE_BYTES:
                break
        yield batch


def _lengths(chance: random.Random, spread: str) -> tuple[int, ...]:
    def between(least: int, most: int) -> int:
        return round(math.exp(chance.uniform(math.log(least), math.log(most))))

    rows = between(1, 256)
    if spread == "even":
        return (between(256, _LONGEST),) * rows
    if spread == "log-normal":
        median = between(256, 8192)
        drawn = (round(chance.lognormvariate(math.log(median), 1)) for _ in range(rows))
        return tuple(min(max(length, 16), _LONGEST) for length in drawn)
    lengths = [chance.randint(200, 1000) for _ in range(rows)]
    lengths[chance.randrange(rows)] = between(16384, _LONGEST)
    return tuple(lengths)
