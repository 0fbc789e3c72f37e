"""Seeded random tensors in the shapes of a recorded call."""

from __future__ import annotations

import itertools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


class Inputs:
    """q is (batch, length, heads, dim), or (tokens, heads, dim) where it has offsets. So are k and v."""

    def __init__(self, fields: dict[str, Any], training: bool, device: torch.device) -> None:
        """`fields` are those of model/recording.py."""
        call = self.call = SimpleNamespace(**fields)
        self.training, self.device, self.dtype = training, device, getattr(torch, call.dtype)
        self._generator = torch.Generator(device).manual_seed(0)
        self.queries, self.keys = (
            list(each) * (call.batch // len(each)) for each in (call.queries, call.keys)
        )
        self.layout = "packed" if training and call.layout == "cache" else call.layout
        self.scale = call.dim**-0.5 if call.scale is None else call.scale
        packs_queries = self.layout == "packed" or len(set(self.queries)) > 1
        self.offsets_q = self.offsets(self.queries) if packs_queries else None
        self.offsets_k = self.offsets(self.keys) if self.layout == "packed" else None
        self.used_k = self._integers(self.keys) if self.layout == "cache" else None
        self.page_table = None
        rows_q = (sum(self.queries),) if packs_queries else (call.batch, self.queries[0])
        rows_k: tuple[int, ...] = (call.batch, call.cache_length or self.keys[0])
        if self.layout == "packed":
            rows_k = (sum(self.keys),)
        elif call.page_size:
            self.page_table = self._pages()
            rows_k = (int(self.page_table.max()) + 1, call.page_size)
        # Scores have a variance of 1 whatever the scale, as in a model that chose it.
        self.q = self._random(*rows_q, call.heads, call.dim).mul_(call.dim**-0.5 / (abs(self.scale) or 1.0))
        self.k = self._random(*rows_k, call.kv_heads, call.dim)
        self.v = self._random(*rows_k, call.kv_heads, call.value_dim)
        self.dout = self._random(*rows_q, call.heads, call.value_dim) if training else None
        self.sinks = self._random(call.heads) if call.sinks else None
        self.slopes = self.bias = None
        if call.alibi:
            self.slopes = 2 ** (-8 * torch.arange(1, call.heads + 1, device=device) / call.heads)
        if call.bias:
            sizes = zip("bhqk", (call.batch, call.heads, self.queries[0], self.keys[0]), strict=True)
            self.bias = self._random(*(size if axis in call.bias else 1 for axis, size in sizes))
        for x in (self.q, self.k, self.v):
            x.requires_grad_(training)

    def offsets(self, lengths: list[int]) -> Tensor:
        return self._integers([0, *itertools.accumulate(lengths)])

    def position_bias(self, sequence: int, rows: Tensor) -> Tensor:
        """(heads or 1, rows, keys), to add to the scores: ALiBi, and -inf where the mask hides a key."""
        call, keys = self.call, torch.arange(self.keys[sequence], device=self.device)
        diagonal = rows[:, None] + (0 if call.top_left else self.keys[sequence] - self.queries[sequence])
        ahead = keys - diagonal
        bias = torch.zeros(1, *ahead.shape, device=self.device)
        if self.slopes is not None:
            bias = -self.slopes[:, None, None] * ahead.abs()
        if call.right is not None:
            bias.masked_fill_(ahead > call.right, -math.inf)
        if call.left is not None:
            bias.masked_fill_(-ahead > call.left, -math.inf)
        if call.chunk:
            bias.masked_fill_(keys // call.chunk != diagonal // call.chunk, -math.inf)
        return bias

    def _pages(self) -> Tensor:
        """Scattered, as in a cache that has been in use."""
        size = self.call.page_size
        needed = torch.tensor([-(-length // size) for length in self.keys])
        used = torch.arange(-(-self.call.cache_length // size)) < needed[:, None]
        table = torch.zeros(used.shape, dtype=torch.int32)
        table[used] = torch.randperm(int(needed.sum()), generator=torch.Generator().manual_seed(0)).int()
        return table.to(self.device)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=self.dtype)
