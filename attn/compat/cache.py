"""A cache as `flash_attn_with_kvcache` describes it. One without pages counts as one page for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import SymInt, Tensor

from attn import torch_private
from attn.compat.arguments import scalar
from attn.execution import unread
from attn.execution.step import shared
from attn.spec.lengths import may_read
from attn.spec.pages import check_page_numbers


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Tensor  # left padding included
    rows: Tensor | None  # of the cache, or of its table, for each sequence
    leftpad: Tensor | None
    table: Tensor | None

    @staticmethod
    def of(
        k: Tensor,
        v: Tensor,
        batch: int,
        lengths: int | Tensor | None,
        rows: Tensor | None,
        leftpad: Tensor | None,
        table: Tensor | None,
    ) -> Cache:
        """Checks shapes and dtypes alone."""
        _check_integers("block_table", table, k, None)
        if lengths is None:
            lengths = k.shape[1] * (1 if table is None else table.shape[1])
        if not isinstance(lengths, Tensor):
            if not isinstance(count := scalar(lengths), (int, SymInt)):
                raise TypeError(f"cache_seqlens must be an int or a tensor, got {type(lengths).__name__}")
            lengths = k.new_full((batch,), count, dtype=torch.int32)  # type: ignore[arg-type]
        for name, x in (("cache_seqlens", lengths), ("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
            _check_integers(name, x, k, batch)
        name, present = ("k_cache", k.shape[0]) if table is None else ("block_table", table.shape[0])
        if rows is None and (present < batch or (present > batch and table is not None)):
            raise ValueError(f"{name} has {present} rows, but the batch has {batch} sequences")
        return Cache(k, v, lengths, rows, leftpad, table)

    def room(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def check_new(self, k: Tensor, v: Tensor) -> None:
        for name, new, kept in (("k", k, self.k), ("v", v, self.v)):
            if not isinstance(new, Tensor) or (new.dtype, new.device) != (kept.dtype, kept.device):
                raise TypeError(f"{name} must be a tensor of {kept.dtype} on {kept.device}, as its cache is")
            if new.dim() != 4 or new.shape != (len(self.lengths), k.shape[1], *kept.shape[2:]):
                raise ValueError(
                    f"{name} must be ({len(self.lengths)}, new tokens, {kept.shape[2]}, {kept.shape[3]}), "
                    f"got {tuple(new.shape)}"
                )

    def checked(self, new: int, last_rotated: int | None = None) -> Cache:
        """Check the values, before anything is written by them. A GPU's are read once while unchanged."""
        if not may_read(self.k.device):
            return self._checked_unread(new, last_rotated)
        read = shared(*self[2:]).read
        if (question := ("cache", self.k.shape[:2], new, last_rotated)) in read:
            return self._checked_unread(new, last_rotated)
        lengths = self.lengths.tolist()
        for index, length in enumerate(lengths):
            if not 0 <= length <= self.room() - new:
                holder = "the cache" if self.table is None else "block_table"
                raise ValueError(
                    f"cache_seqlens[{index}] is {length}, with {new} new tokens; "
                    f"a row of {holder} holds {self.room()}"
                )
            if last_rotated is not None and length > last_rotated:
                raise ValueError(
                    f"cache_seqlens[{index}] is {length}, and rotary_cos ends too soon after that"
                )
        present = len(self.k if self.table is None else self.table)
        for name, x, limits in (
            ("cache_batch_idx", self.rows, [present - 1] * len(lengths)),
            ("cache_leftpad", self.leftpad, lengths),
        ):
            for index, value in enumerate([] if x is None else x.tolist()):
                if not 0 <= value <= limits[index]:
                    raise ValueError(f"{name}[{index}] is {value}; it must be from 0 to {limits[index]}")
        if self.table is not None:
            check_page_numbers(self._pages().cpu(), [length + new for length in lengths], *self.k.shape[:2])
        read[question] = True
        return self

    def _checked_unread(self, new: int, last_rotated: int | None) -> Cache:
        """`append` and `attention` check the pages."""
        k, v, lengths, rows, leftpad, table = self
        most = self.room() - new if last_rotated is None else torch.sym_min(self.room() - new, last_rotated)
        lengths = unread.within(lengths, most, "cache_seqlens")
        if rows is not None:
            rows = unread.within(rows, (k if table is None else table).shape[0] - 1, "cache_batch_idx")
        if leftpad is not None:
            leftpad = unread.within(leftpad.where(leftpad <= lengths, -1), self.room(), "cache_leftpad")
        return Cache(k, v, lengths, rows, leftpad, table)

    def positions(self, count: int) -> Tensor:
        """(batch, count): those after each sequence's last token."""
        ends = self.lengths[:, None]
        return ends if count == 1 else ends + torch.arange(count, device=ends.device)

    def append(self, k: Tensor, v: Tensor) -> Cache:
        page, slot = self._places(self.positions(k.shape[1]))
        if self.table is not None and not may_read(k.device):
            page = unread.within(page.flatten(), self.k.shape[0] - 1, "block_table").view_as(page)
        self.k[page, slot], self.v[page, slot] = k, v
        return Cache(self.k, self.v, self._grown(k.shape[1]), *self[3:])

    def _grown(self, new: int) -> Tensor:
        """The lengths with `new` tokens. A step's layers get one tensor, so `attention` reads it once."""
        if not may_read(self.k.device):
            return self.lengths + new
        read, name = shared(*self[2:]).read, ("grown", new, torch_private.current_stream(self.k.device))
        if (grown := read.get(name)) is None:
            with torch.inference_mode(False):  # where writes are counted
                grown = read[name] = torch.empty_like(self.lengths)
        # Each layer writes it, to follow writes that PyTorch did not count. Nor does it count this one.
        torch.add(self.lengths, new, out=grown.data)
        return grown

    def for_attention(self, needs_table: bool) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """k, v, `block_table` and `seqlens_kv`."""
        k, v, lengths, rows, leftpad, table = self
        if leftpad is not None:  # as pages of one token, a sequence can start anywhere
            positions = leftpad[:, None] + torch.arange(self.room(), device=k.device)
            page, slot = self._places(positions.clamp(max=self.room() - 1))
            return (
                k.flatten(0, 1)[:, None],
                v.flatten(0, 1)[:, None],
                page * k.shape[1] + slot,
                lengths - leftpad,
            )
        if table is None and rows is None and not needs_table:
            batch = lengths.shape[0]
            return (k, v, None, lengths) if k.shape[0] == batch else (k[:batch], v[:batch], None, lengths)
        return k, v, self._pages(), lengths

    def _pages(self) -> Tensor:
        if self.table is not None:
            return self.table if self.rows is None else self.table[self.rows]
        if self.rows is not None:
            return self.rows[:, None]
        return torch.arange(len(self.lengths), dtype=torch.int32, device=self.k.device)[:, None]

    def _places(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The page and the slot of each of (batch, count) positions."""
        if self.table is None:
            return self._pages(), positions
        size = self.k.shape[1]
        return self._pages().gather(1, positions.long() // size), positions % size


def _check_integers(name: str, x: Tensor | None, cache: Tensor, batch: int | None) -> None:
    """Without `batch`, it is a table."""
    if x is None:
        return
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{name} must be a tensor of int32 or int64, got {getattr(x, 'dtype', type(x).__name__)}"
        )
    if x.device != cache.device:
        raise ValueError(f"{name} is on {x.device} and the cache is on {cache.device}")
    if x.dim() != 2 if batch is None else x.shape != (batch,):
        wanted = "(batch, pages)" if batch is None else f"({batch},)"
        raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")
