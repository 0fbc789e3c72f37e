"""A recording: each distinct attention call of a job, and how often it was made."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from attn_qa.model.record import Record

Lengths = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class Call(Record):
    """Shapes, lengths and options, free of any library's conventions. docs/compare.md has each field."""

    model_config = ConfigDict(allow_inf_nan=False)

    device: Literal["cuda", "cpu"]
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    layout: Literal["dense", "packed", "cache"]
    heads: PositiveInt
    kv_heads: PositiveInt
    dim: PositiveInt
    value_dim: PositiveInt
    batch: PositiveInt
    queries: Lengths  # One for each sequence, or one for all.
    keys: Lengths
    cache_length: NonNegativeInt = 0  # The keys that each sequence has room for.
    page_size: NonNegativeInt = 0
    left: NonNegativeInt | None = None
    right: NonNegativeInt | None = None  # 0 is causal.
    top_left: bool = False
    chunk: NonNegativeInt = 0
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
        return self


class CountedCall(Call):
    kernel: str  # The one that ran it.
    forward: NonNegativeInt
    backward: NonNegativeInt = 0


class Recording(Record):
    version: Literal[1]
    left_out: dict[str, NonNegativeInt] = Field(default={})  # Calls that could not be described, by reason.
    calls: tuple[CountedCall, ...]
