"""Sequence lengths and prefix sums: checked once, copied, and kept on both host and device."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.spec.call import Extent, Offsets
from attn.spec.sides import Side, check_dense, check_tokens, checked_side, unread_side

Integers: TypeAlias = Tensor | Sequence[int]
_is_in_operator = ContextVar("is_in_operator", default=False)


class Packing:
    """The lengths of a batch's sequences, checked once. Passing one to `attention` costs no read.

    Give each side either `seqlens_*` (B,) or `cu_seqlens_*` (B+1,), as integer tensors or lists.
    `starts_*` (B,), beside `seqlens_*`, places packed sequences with padding between them.
    """

    __slots__ = ("device", "kv", "offsets", "q")

    def __init__(
        self,
        *,
        cu_seqlens_q: Integers | None = None,
        cu_seqlens_kv: Integers | None = None,
        seqlens_q: Integers | None = None,
        seqlens_kv: Integers | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        starts_q: Integers | None = None,
        starts_kv: Integers | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        arguments = {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "seqlens_q": seqlens_q,
            "seqlens_kv": seqlens_kv,
            "starts_q": starts_q,
            "starts_kv": starts_kv,
        }
        given = {name: value for name, value in arguments.items() if value is not None}
        bounds = {"q": max_seqlen_q, "kv": max_seqlen_kv}
        _check_forms(given, bounds)
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        if device is None and tensors:
            device = tensors[0].device
        self.device: torch.device = torch.empty(0, device=device).device  # gives "cuda" its index

        names = [side for side in bounds if f"seqlens_{side}" in given or f"cu_seqlens_{side}" in given]
        if may_read(self.device):
            values = _read(given)
            sides = {side: checked_side(side, values, self.device) for side in names}
        else:
            if not torch.compiler.is_compiling():
                _check_capturable(given, self.device)
            sides = {side: unread_side(side, given, bounds[side], self.device) for side in names}
        self.q: Side | None = sides.get("q")
        self.kv: Side | None = sides.get("kv")
        query, key = self.packed_sides()
        if len(query.cu) != len(key.cu):
            raise ValueError(
                f"{query.argument} describes {len(query.cu) - 1} sequences "
                f"and {key.argument} describes {len(key.cu) - 1}; they must agree"
            )
        for side, laid_out in (("q", query), ("kv", key)):
            bound = bounds[side]
            if bound is not None and laid_out.host_cu is not None and bound < (laid_out.longest or 0):
                raise ValueError(
                    f"max_seqlen_{side} is {bound}, "
                    f"but {laid_out.argument} holds a sequence of {laid_out.longest} tokens"
                )
        self.offsets: Offsets | None = None if query.host_cu is None else offsets_of(query, key, 0, 0)

    def packed_sides(self) -> tuple[Side, Side]:
        """Both sides of packed input, where a side that was left out is laid out like the other."""
        query = self.kv if self.q is None else self.q
        key = self.q if self.kv is None else self.kv
        assert query is not None
        assert key is not None
        return query, key

    def check_rows(self, rows_q: Sequence[int], rows_kv: Sequence[int]) -> None:
        """Check it against tensors whose leading axes are (tokens,) or (batch, length)."""
        packed = len(rows_q) == 1
        query, key = self.packed_sides() if packed else (self.q, self.kv)
        for side, rows, tensor in ((query, rows_q, "q"), (key, rows_kv, "k")):
            if side is not None and packed:
                check_tokens(side.as_seen(), rows[0], tensor)
            elif side is not None:
                check_dense(side.as_seen(), rows[0], rows[1], tensor)

    def __repr__(self) -> str:
        sides = (side for side in (self.q, self.kv) if side is not None)
        described = ", ".join(f"{side.argument}: {len(side.cu) - 1} sequences" for side in sides)
        return f"<Packing on {self.device}, {described}>"


class RawLengths(NamedTuple):
    """The arguments of `attention` that describe sequences, as the caller gave them."""

    cu_seqlens_q: Integers | None = None
    cu_seqlens_kv: Integers | None = None
    seqlens_q: Integers | None = None
    seqlens_kv: Integers | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}


Lengths: TypeAlias = Packing | RawLengths


def as_packing(lengths: Lengths, device: torch.device) -> Packing:
    return lengths if isinstance(lengths, Packing) else Packing(**lengths.given(), device=device)


def with_trailing_tokens(packing: Packing) -> Packing:
    """Lets unread sequences end before their tensors do. No kernel writes the rows after them."""
    if packing.q is not None:
        packing.q = packing.q._replace(may_trail=True)
    if packing.kv is not None:
        packing.kv = packing.kv._replace(may_trail=True)
    return packing


def offsets_of(query: Side, key: Side, room_q: int, room_kv: int) -> Offsets:
    """The two sides as a kernel takes them. `room_*` stands in for a longest length that is unknown."""
    if query.host_cu is not None and key.host_cu is not None:
        extent = Extent.of_lengths(query.host_lengths, key.host_lengths)
        return Offsets(query.cu, key.cu, query.host_cu, key.host_cu, extent)
    max_q = room_q if query.longest is None else query.longest
    max_kv = room_kv if key.longest is None else key.longest
    return Offsets(query.cu, key.cu, None, None, Extent.unread(len(query.cu) - 1, max_q, max_kv))


def _check_forms(given: dict[str, Integers], bounds: dict[str, int | None]) -> None:
    if not given:
        raise ValueError("no sequences are described: pass seqlens_q or cu_seqlens_q, or their _kv forms")
    for side, bound in bounds.items():
        if f"seqlens_{side}" in given and f"cu_seqlens_{side}" in given:
            raise ValueError(
                f"pass either seqlens_{side} (lengths) or cu_seqlens_{side} (prefix sums), not both"
            )
        if f"starts_{side}" in given and f"seqlens_{side}" not in given:
            raise ValueError(f"starts_{side} needs seqlens_{side}, the real length of each sequence")
        if bound is None:
            continue
        if isinstance(bound, bool) or not isinstance(bound, (int, torch.SymInt)):
            raise TypeError(f"max_seqlen_{side} must be an int, got {type(bound).__name__}")
        if bound < 0:
            raise ValueError(f"max_seqlen_{side} must not be negative, got {bound}")
    for name, value in given.items():
        if isinstance(value, (set, frozenset, dict)):  # these would be read in some order of their own
            raise TypeError(f"{name} must be an integer tensor or a list of ints, got {value!r}")
        if not isinstance(value, Tensor):
            continue
        if value.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must hold int32 or int64, got {value.dtype}")
        if value.dim() != 1:
            raise ValueError(f"{name} must have one dimension, got shape {tuple(value.shape)}")


def may_read(device: torch.device) -> bool:
    """Whether values may be brought to the host now, and tensors be kept for later calls.

    Not while compiling, or capturing a CUDA graph. Nor in a compiled program's operators: with CUDA graphs,
    their first run is not captured, but takes memory that must be free when it ends.
    """
    if torch.compiler.is_compiling():
        return False
    return device.type != "cuda" or not (_is_in_operator.get() or torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def in_operator() -> Iterator[None]:
    token = _is_in_operator.set(True)
    try:
        yield
    finally:
        _is_in_operator.reset(token)


def _check_capturable(given: dict[str, Integers], device: torch.device) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor) or value.device != device:
            raise ValueError(
                f"{name} must be a tensor on {device} during CUDA graph capture, or in an earlier Packing"
            )


def _read(given: dict[str, Integers]) -> dict[str, list[int]]:
    """Every argument's values, with a single device-to-host read."""
    values = {}
    remote = {}
    for name, value in given.items():
        if isinstance(value, Tensor) and not value.is_cpu:
            remote[name] = value
            continue
        try:
            values[name] = value.tolist() if isinstance(value, Tensor) else list(map(operator.index, value))
        except TypeError:
            raise TypeError(f"{name} must be an integer tensor or a list of ints, got {value!r}") from None
    if len({tensor.device for tensor in remote.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in remote.items())
        raise ValueError(f"lengths and offsets must share one device, got {places}")
    joined = torch.cat(list(remote.values())).tolist() if remote else []
    for name, tensor in remote.items():
        values[name], joined = joined[: len(tensor)], joined[len(tensor) :]
    return values
