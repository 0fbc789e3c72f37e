"""One call to try, as plain data. It says all about the call's tensors, down to their strides and values."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

STRIDED = ("q", "k", "v", "dout", "mask")
"""The tensors whose place in memory varies."""
WITH_SPARE_ROWS = ("padded", "cache", "paged")
CACHES = ("cache", "paged")
_ITEM_BYTES = {"float8_e4m3fn": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "bool": 1}


@dataclass(frozen=True)
class Case:
    """docs/guides/fuzz.md explains the fields. A default is the plainest value."""

    dtype: str = "bfloat16"
    layout: str = "dense"  # Or packed, padded (dense, with lengths for both sides), cache or paged.
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    dim: int = 64
    value_dim: int = 64
    queries: tuple[int, ...] = (1,)  # The lengths. They repeat until the batch is full.
    keys: tuple[int, ...] = (1,)
    spare: int = 0  # Rows after the longest sequence. Packed input overstates its longest by as many.
    page_size: int = 0
    left_padding: int = 0  # Of every other sequence in a cache.
    shuffled: bool = False  # A cache's entries are in another order than the queries.
    appended: int = 0  # The last keys of each sequence, which the call itself writes into the cache.
    left: int | None = None
    right: int | None = None  # 0 is causal.
    chunk: int = 0
    scale: float | None = None
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    mask: str = ""  # Its pattern.
    mask_axes: str = ""  # Those of "bhqk" along which it varies.
    hidden: str = ""  # What marks a hidden key: "False", "-inf", "lowest" or a number.
    float32_mask: bool = False
    backward: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    lse: bool = False
    lse_grad: bool = False
    num_splits: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # The library's own, which leave the answer alone.
    strides: dict[str, str] = field(default_factory=dict)  # By tensor, unless it is contiguous.
    values: str = ""
    strength: float = 1.0  # How far the values are from ordinary ones.
    poison: bool = False  # Memory that the kernel should not read holds NaN, and not zeros.
    seed: int = 0

    @staticmethod
    def of(fields: dict[str, Any]) -> Case:
        """From JSON."""
        case = Case(**fields)
        return case.but(queries=tuple(case.queries), keys=tuple(case.keys))

    def fields(self) -> dict[str, Any]:
        """Those that are not at their default."""
        plainest = vars(Case())
        return {name: value for name, value in vars(self).items() if value != plainest[name]}

    def but(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_fp8(self) -> bool:
        return _ITEM_BYTES[self.dtype] == 1

    @property
    def wide_dtype(self) -> str:
        """Of the output."""
        return "bfloat16" if self.is_fp8 else self.dtype

    @property
    def mask_dtype(self) -> str:
        return "bool" if self.hidden == "False" else "float32" if self.float32_mask else self.wide_dtype

    @property
    def packs_queries(self) -> bool:
        return self.layout == "packed" or (self.layout in CACHES and len(set(self.queries)) > 1)

    @property
    def room(self) -> int:
        """The rows of k for each sequence, unless it is packed."""
        rows = max(self.keys) + self.spare + self.left_padding
        return max(1, -(-rows // self.page_size)) * self.page_size if self.page_size else rows

    def total(self, lengths: tuple[int, ...]) -> int:
        times, rest = divmod(self.batch, len(lengths))
        return times * sum(lengths) + sum(lengths[:rest])

    def shape(self, name: str) -> tuple[int, ...]:
        """Of one of STRIDED. That of a paged cache is before it is cut into pages."""
        rows_q = max(self.queries) + self.spare * (self.layout == "padded")
        if name == "mask":
            sizes = zip("bhqk", (self.batch, self.heads, rows_q, self.room), strict=True)
            return tuple(size if axis in self.mask_axes else 1 for axis, size in sizes)
        dim = self.dim if name in ("q", "k") else self.value_dim
        if name in ("q", "dout"):
            rows = (self.total(self.queries),) if self.packs_queries else (self.batch, rows_q)
            return (*rows, self.heads, dim)
        rows = (self.total(self.keys),) if self.layout == "packed" else (self.batch, self.room)
        return (*rows, self.kv_heads, dim)

    def item_bytes(self, name: str) -> int:
        return _ITEM_BYTES[self.mask_dtype if name == "mask" else self.dtype]

    @property
    def tensors(self) -> list[str]:
        """Those of STRIDED that it has."""
        return ["q", "k", "v"] + ["dout"] * self.backward + ["mask"] * bool(self.mask)

    @property
    def scores(self) -> int:
        """At most."""
        return self.batch * self.heads * max(self.queries) * max(self.keys)
