"""One side of a Packing: its lengths, from values or from tensors that stay unread, and their checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attn.errors import TrailingTokens

_INT32_MAX = 2**31 - 1


class Side(NamedTuple):
    """The sequences of the queries, or of the keys and values."""

    argument: str  # what the caller named, for errors
    cu: Tensor  # prefix sums of the real lengths
    starts: Tensor | None  # each sequence's first token, when padding lies between them
    longest: int | None
    host_cu: tuple[int, ...] | None  # None when the values were not read
    host_starts: tuple[int, ...] | None
    lengths: Tensor | None = None  # int32, for `seqlens_kv`: a cache is read in place by them
    may_trail: bool = False  # unread, and the tensor may have tokens after the last sequence

    def as_seen(self) -> Side:
        """Without host values, a compiled graph does not specialise on one batch's lengths."""
        if torch.compiler.is_compiling():
            return Side(
                self.argument, self.cu, self.starts, self.longest, None, None, self.lengths, self.may_trail
            )
        return self

    def fills(self, shape: Sequence[int]) -> bool:
        """Whether dense rows of (batch, length, ...) are known to hold no padding."""
        host_cu = self.as_seen().host_cu
        return host_cu is not None and host_cu[-1] == shape[0] * shape[1]

    @property
    def host_lengths(self) -> list[int]:
        assert self.host_cu is not None
        return [stop - start for start, stop in pairwise(self.host_cu)]


def checked_side(side: str, values: dict[str, list[int]], device: torch.device) -> Side:
    argument = f"cu_seqlens_{side}" if f"cu_seqlens_{side}" in values else f"seqlens_{side}"
    lengths = _lengths(argument, values[argument])
    cu = (0, *accumulate(lengths))
    if cu[-1] > _INT32_MAX:
        raise ValueError(f"{argument} describes {cu[-1]} tokens, more than int32 holds")
    longest = max(lengths, default=0)
    device_cu = torch.tensor(cu, dtype=torch.int32, device=device)
    starts = values.get(f"starts_{side}")
    if starts is None:
        on_device = device_cu.diff() if argument == "seqlens_kv" else None
        return Side(argument, device_cu, None, longest, cu, None, on_device)
    _check_starts(side, starts, lengths)
    return Side(
        argument, device_cu, torch.tensor(starts, dtype=torch.int64, device=device), longest, cu, (*starts,)
    )


def _lengths(argument: str, values: list[int]) -> list[int]:
    if not argument.startswith("cu_"):
        for index, length in enumerate(values):
            if length < 0:
                raise ValueError(f"{argument}[{index}] is {length}; a length must not be negative")
        return values
    if not values or values[0] != 0:
        raise ValueError(f"{argument} must start at 0, got {values[0] if values else 'no entries'}")
    for index, (start, stop) in enumerate(pairwise(values), start=1):
        if stop < start:
            raise ValueError(
                f"{argument} must not decrease, but falls from {start} to {stop} at index {index}"
            )
    return [stop - start for start, stop in pairwise(values)]


def _check_starts(side: str, starts: list[int], lengths: list[int]) -> None:
    if len(starts) != len(lengths):
        raise ValueError(f"starts_{side} has {len(starts)} entries and seqlens_{side} has {len(lengths)}")
    free = 0
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if start < free:
            raise ValueError(f"starts_{side}[{index}] is {start}, but the first free token is {free}")
        free = start + length


def unread_side(
    side: str, given: Mapping[str, Tensor | Sequence[int]], bound: int | None, device: torch.device
) -> Side:
    argument = f"cu_seqlens_{side}" if f"cu_seqlens_{side}" in given else f"seqlens_{side}"
    values = torch.as_tensor(given[argument], device=device)
    if values.is_floating_point() and values.numel():
        raise TypeError(f"{argument} must be an integer tensor or a list of ints")
    values = as_int32(values)
    if argument.startswith("cu_"):
        cu = values
    else:
        cu = torch.nn.functional.pad(values.cumsum(0, dtype=torch.int32), (1, 0))
    starts = torch.as_tensor(given[f"starts_{side}"], device=device) if f"starts_{side}" in given else None
    if starts is not None and starts.shape != values.shape:
        raise ValueError(f"starts_{side} has {len(starts)} entries and seqlens_{side} has {len(values)}")
    return Side(argument, cu, starts, bound, None, None, values if argument == "seqlens_kv" else None)


def as_int32(values: Tensor) -> Tensor:
    """Contiguous. A number that is out of range stays so."""
    if values.dtype != torch.int32:
        values = values.clamp(-_INT32_MAX, _INT32_MAX).int()
    return values.contiguous()


def check_tokens(side: Side, tokens: int, tensor: str) -> None:
    if side.host_cu is None:
        return
    if side.host_starts is None:
        if side.host_cu[-1] != tokens:
            raise (TrailingTokens if side.host_cu[-1] < tokens else ValueError)(
                f"{side.argument} describes {side.host_cu[-1]} tokens, but {tensor} has {tokens}; "
                "for padding between or after sequences, use attn.Packing with starts"
            )
    elif side.host_starts and (end := side.host_starts[-1] + side.host_cu[-1] - side.host_cu[-2]) > tokens:
        raise ValueError(f"starts and {side.argument} reach token {end}, but {tensor} has {tokens}")


def check_dense(side: Side, batch: int, length: int, tensor: str) -> None:
    if side.argument.startswith("cu_") or side.starts is not None:
        name = side.argument if side.starts is None else side.argument.replace("seqlens", "starts")
        raise ValueError(
            f"{name} describes packed input and needs qkv_format='thd'; "
            "a dense format takes only seqlens_q and seqlens_kv, meaning right padding"
        )
    if len(side.cu) - 1 != batch:
        raise ValueError(
            f"{side.argument} has {len(side.cu) - 1} entries, but {tensor} has a batch of {batch}"
        )
    if side.host_cu is not None and side.longest is not None and side.longest > length:
        raise ValueError(f"{side.argument} holds {side.longest}, but {tensor} has a length of {length}")
