"""A recording: each distinct attention call of a job, and how often it was made."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, model_validator

from attn_qa.model.record import Record

# Far beyond any real call, and small enough that estimating and replaying one ends.
MOST_SEQUENCES = 2**24
MOST_TOKENS = 2**31
MOST_WIDTH = 2**16
MOST_ELEMENTS = 2**40
MOST_CALLS = 10**15

Width = Annotated[int, Field(ge=1, le=MOST_WIDTH)]
Length = Annotated[int, Field(ge=0, le=MOST_TOKENS)]
Lengths = Annotated[tuple[Length, ...], Field(min_length=1, fail_fast=True)]
Reach = Annotated[int, Field(ge=0, lt=2**63)]  # Some callers write "unbounded" as the largest integer.
Count = Annotated[int, Field(ge=0, le=MOST_CALLS)]


class Call(Record):
    """Shapes, lengths and options, free of any library's conventions. See docs/guides/compare.md."""

    model_config = ConfigDict(allow_inf_nan=False)

    device: Literal["cuda", "cpu"]
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    layout: Literal["dense", "packed", "cache"]
    heads: Width
    kv_heads: Width
    dim: Width
    value_dim: Width
    batch: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)]
    queries: Lengths  # One for each sequence, or one for all.
    keys: Lengths
    cache_length: Length = 0  # The keys that each sequence has room for.
    page_size: Length = 0
    left: Reach | None = None
    right: Reach | None = None  # 0 is causal.
    top_left: bool = False
    chunk: Length = 0
    scale: float | None = None
    softcap: NonNegativeFloat = 0.0
    dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    deterministic: bool = False
    alibi: bool = False
    sinks: bool = False
    bias: Annotated[str, Field(pattern="^b?h?q?k$")] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError("kv_heads must divide heads")
        if not {len(self.queries), len(self.keys)} <= {1, 1 if self.layout == "dense" else self.batch}:
            raise ValueError("queries and keys need one length, or unless dense one for each of the batch")
        if not (any(self.queries) and any(self.keys)):
            raise ValueError("a call needs a query and a key")
        if self.layout == "cache" and max(self.keys) > self.cache_length:
            raise ValueError("cache_length must hold the longest of keys")
        if (self.page_size and self.layout != "cache") or (self.bias and self.layout != "dense"):
            raise ValueError("page_size needs the layout cache, and bias the layout dense")
        tokens = max(sum(lengths) * self.batch // len(lengths) for lengths in (self.queries, self.keys))
        if tokens * self.heads * max(self.dim, self.value_dim) > MOST_ELEMENTS:
            raise ValueError(f"tokens x heads x dim is past the limit of {MOST_ELEMENTS:,}")
        return self


class CountedCall(Call):
    kernel: str  # The one that ran it.
    forward: Count
    backward: Count = 0


class Recording(Record):
    version: Literal[1]
    left_out: dict[str, Count] = Field(default={})  # Calls that could not be described, by reason.
    calls: Annotated[tuple[CountedCall, ...], Field(fail_fast=True)]
