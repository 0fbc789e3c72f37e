"""The shapes that are timed, and how a user writes down another."""

from __future__ import annotations

from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt


def _split(value: Any) -> Any:
    return value.split("+") if isinstance(value, str) else value


class Shape(pydantic.BaseModel, frozen=True, extra="forbid"):
    name: str
    batch: PositiveInt = 1
    length: PositiveInt = 8192
    keys: PositiveInt | None = None  # where they differ from `length`
    packed: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_split)] = ()  # replaces the three above
    heads: PositiveInt = 16
    kv_heads: PositiveInt | None = None
    dim: PositiveInt = 128
    causal: bool = False
    window: PositiveInt | None = None  # the keys that a query sees, its own included
    backward: bool = True

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % (self.kv_heads or 1):
            raise ValueError("kv_heads must divide heads")
        if self.packed and (not any(self.packed) or self.model_fields_set & {"batch", "length", "keys"}):
            raise ValueError("packed needs a token, and takes the place of batch, length and keys")
        if self.window and not self.causal:
            raise ValueError("a window needs causal=true")
        if self.causal and self.length > (self.keys or self.length):
            raise ValueError("a causal shape needs at least as many keys as its length")
        return self

    @property
    def sequences(self) -> list[tuple[int, int]]:
        """The queries and keys of each."""
        return [(n, n) for n in self.packed] or [(self.length, self.keys or self.length)] * self.batch

    def flops(self, training: bool) -> float:
        """Two matrix products over the visible scores, and five more in backward."""
        scores = sum(self._visible(queries, keys) for queries, keys in self.sequences)
        return (14 if training else 4) * scores * self.heads * self.dim

    def _visible(self, queries: int, keys: int) -> int:
        if not self.causal:
            return queries * keys
        return sum(min(seen, self.window or seen) for seen in range(keys - queries + 1, keys + 1))


STANDARD = (
    Shape(name="causal-8k", batch=2, causal=True),
    Shape(name="full-8k", batch=2),
    Shape(name="causal-1k", batch=16, length=1024, causal=True),
    Shape(name="causal-8k-dim64", batch=2, heads=32, dim=64, causal=True),
    Shape(name="causal-8k-gqa", batch=2, heads=32, kv_heads=8, causal=True),
    Shape(name="window-1k-in-8k", batch=2, causal=True, window=1024),
    Shape(name="packed-causal", packed=(4096, 1000, 0, 3096, 8192), causal=True),
    Shape(name="decode", batch=32, length=1, keys=8192, heads=32, kv_heads=8, backward=False),
)
# Here the host's time and the GPU's are close. They are timed so that small calls are ranked too.
SMALL = (
    Shape(name="small-causal-1k", length=1024, causal=True),
    Shape(name="small-causal-4k", length=4096, causal=True),
    Shape(name="small-gqa-2k", length=2048, heads=32, kv_heads=8, causal=True),
    Shape(name="small-packed", packed=(1024, 300, 724), causal=True),
    Shape(name="small-decode", length=1, keys=8192, heads=32, kv_heads=8, backward=False),
)
# So small that the GPU waits for the host.
TINY = (
    Shape(name="tiny-dense", length=128, heads=2, dim=64, causal=True),
    Shape(name="tiny-packed", packed=(48, 80), heads=2, dim=64, causal=True),
)
NAMED = {shape.name: shape for shape in (*STANDARD, *SMALL, *TINY)}


def parse(text: str) -> Shape:
    """A standard shape's name, or fields such as `batch=4,length=2048,causal=true`."""
    if text in NAMED:
        return NAMED[text]
    pairs = [[part.strip() for part in field.split("=")] for field in text.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"got {text!r}; expected one of {', '.join(NAMED)}, or FIELD=VALUE,... "
            f"with each of these at most once: {', '.join(Shape.model_fields)}"
        )
    try:
        return Shape.model_validate({"name": text} | dict(pairs))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([text, *map(str, first["loc"]), first["msg"]])) from None
