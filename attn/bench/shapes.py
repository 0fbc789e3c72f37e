"""The shapes that are timed, and how a user writes down another."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt


def _split(value: Any) -> Any:
    return value.split("+") if isinstance(value, str) else value


_Lengths = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_split)]


class Shape(pydantic.BaseModel, frozen=True, extra="forbid"):
    name: str
    batch: PositiveInt = 1
    length: PositiveInt = 8192
    keys: PositiveInt | None = None  # where they differ from `length`
    packed: _Lengths = ()  # replaces the three above
    key_lengths: _Lengths = ()  # of each packed sequence, or those in use of a cache that has room for `keys`
    heads: PositiveInt = 16
    kv_heads: PositiveInt | None = None
    dim: PositiveInt = 128
    causal: bool = False
    window: PositiveInt | None = None  # the keys that a query sees, its own included and those ahead left out
    backward: bool = True
    ahead: PositiveInt | None = None  # the later keys that a query sees
    value_dim: PositiveInt | None = None
    dtype: Literal["bfloat16", "float16", "float32", "float64"] = "bfloat16"
    page_size: NonNegativeInt = 0
    softcap: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    deterministic: bool = False
    alibi: bool = False
    sinks: bool = False
    mask: Annotated[str, Field(pattern="^b?h?q?k$")] | None = None  # the axes of an additive mask

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % (self.kv_heads or 1):
            raise ValueError("kv_heads must divide heads")
        if self.packed and (not any(self.packed) or self.model_fields_set & {"batch", "length", "keys"}):
            raise ValueError("packed needs a token, and takes the place of batch, length and keys")
        if (self.window and self.right is None) or (self.causal and self.ahead):
            raise ValueError("a window needs causal=true or ahead, and not both")
        if self.key_lengths and len(self.key_lengths) != (len(self.packed) or self.batch):
            raise ValueError("key_lengths needs one length for each sequence")
        if self.is_cache and not self.packed and max(self.key_lengths) > (self.keys or self.length):
            raise ValueError("keys must hold the longest of key_lengths")
        if (self.page_size and not self.key_lengths) or (self.mask and (self.packed or self.key_lengths)):
            raise ValueError("page_size needs key_lengths, and mask a dense shape without them")
        least = [
            (keys, queries if self.right is not None else min(queries, 1)) for queries, keys in self.sequences
        ]
        if any(keys < needed for keys, needed in least):
            raise ValueError("each sequence needs a key, and if causal at least as many keys as its length")
        return self

    @property
    def right(self) -> int | None:
        return 0 if self.causal else self.ahead

    @property
    def is_cache(self) -> bool:
        return bool(self.page_size or (self.key_lengths and not self.packed))

    @property
    def is_rankable(self) -> bool:
        """Whether a ranking can cover such calls, at least those without a backward."""
        special = self.is_cache or self.softcap or self.dropout or self.alibi or self.sinks or self.mask
        return self.dtype.endswith("16") and not special

    @property
    def longest(self) -> int:
        return max(self.packed, default=self.length)

    @property
    def sequences(self) -> list[tuple[int, int]]:
        """The queries and keys of each."""
        queries = self.packed or (self.length,) * self.batch
        keys = self.key_lengths or self.packed or (self.keys or self.length,) * self.batch
        return list(zip(queries, keys, strict=True))

    @property
    def summary(self) -> str:
        tokens = (
            f"{len(self.packed)} packed in {sum(self.packed)}"
            if self.packed
            else f"{self.batch} x {self.length}"
        )
        longest_keys = max(keys for _, keys in self.sequences)
        options = ("window", "ahead", "page_size", "softcap", "dropout")
        parts = [
            tokens + (f" over {longest_keys}" if longest_keys != self.longest else ""),
            f"{self.heads}/{self.kv_heads or self.heads} heads of {self.dim}",
            self.dtype,
            *(name for name in ("causal", "deterministic", "alibi", "sinks", "mask") if getattr(self, name)),
            *(f"{name} {value:g}" for name in options if (value := getattr(self, name))),
        ]
        return ", ".join(parts)

    def flops(self, training: bool, tile: int = 1) -> float:
        """Two matrix products over the visible scores, and five more in backward.

        With `tile`, fewer queries count as that many, since they take as long.
        """
        scores = sum(self._visible(q, k) * max(1, tile / q) for q, k in self.sequences if q)
        return (7 if training else 2) * scores * self.heads * (self.dim + (self.value_dim or self.dim))

    def _visible(self, queries: int, keys: int) -> int:
        """All, less a triangle past the window's right end and another before its left."""

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        hidden = 0 if self.right is None else triangle(queries - 1 - self.right)
        if self.window:
            hidden += triangle(keys - self.window) - triangle(keys - queries - self.window)
        return queries * keys - hidden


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
