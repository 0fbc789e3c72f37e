"""Check lengths, offsets and pages where they lie, without waiting for a GPU.

That is for a compiled or captured call, and for a tensor that has passed on the host but may since have been
written in a way that PyTorch does not count. A GPU stops with a device-side assertion, and a CPU raises
ValueError. Whoever gets a value back must go on with that one, so that a graph keeps the check ahead of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn import torch_private
from attn.backends import toolchain
from attn.spec.sides import Side


def check(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:
        torch_private.assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def within(values: Tensor, most: int, name: str) -> Tensor:
    """(batch,) integers, which must be from 0 to `most`."""
    if kernels := _kernels_for(values):
        kernels.check_rows(values, most, None, 0, 0)
        return values
    return _required(values, ((values >= 0) & (values <= most)).all(), f"{name} is out of range")


def offsets(cu: Tensor, longest: int | None, tokens: int, name: str, may_trail: bool = False) -> Tensor:
    """Prefix sums, which must rise from 0 to `tokens` in steps of at most `longest`."""
    if kernels := _kernels_for(cu):
        kernels.check_offsets(cu, tokens if longest is None else longest, 0 if may_trail else tokens, tokens)
        return cu
    fits = _are_lengths(cu, longest) & (cu[-1] <= tokens if may_trail else cu[-1] == tokens)
    return _required(cu, fits, f"{name} does not fit the number of tokens, or max_seqlen")


def offsets_check(cu: Tensor, longest: int, tokens: int, name: str) -> Callable[[], object]:
    """`offsets`, for every layer of a step to repeat."""
    if kernels := _kernels_for(cu):
        return partial(kernels.check_offsets, cu, longest, tokens, tokens)
    return partial(offsets, cu, longest, tokens, name)


def packed(side: Side, tokens: int) -> Side:
    """Sequences among `tokens`."""
    if side.host_cu is not None:
        return side
    if side.starts is None:
        return side._replace(cu=offsets(side.cu, side.longest, tokens, side.argument, side.may_trail))
    ends = side.starts.long() + side.cu.diff()
    apart = ((side.starts >= pad(ends, (1, 0))[:-1]) & (side.starts <= tokens) & (ends <= tokens)).all()
    message = f"{side.argument} and its starts overlap, or do not fit the number of tokens or max_seqlen"
    return side._replace(cu=_required(side.cu, apart & _are_lengths(side.cu, side.longest), message))


def padded(side: Side, room: int) -> Side:
    """Sequences in rows of `room` tokens."""
    if side.host_cu is not None:
        return side
    fits = _are_lengths(side.cu, side.longest) & (side.cu.diff() <= room).all()
    message = f"{side.argument} holds a length that is negative, or beyond its row or max_seqlen"
    return side._replace(cu=_required(side.cu, fits, message))


def paged(side: Side, table: Tensor, k: Tensor) -> tuple[Side, Tensor]:
    """Before the keys are gathered from their pages."""
    if side.host_cu is not None and table.is_cpu:
        return side, table
    side = padded(side, table.shape[1] * k.shape[1])
    return side, pages(table, side.cu.diff(), k.shape)


def pages(table: Tensor, lengths: Tensor, shape_k: torch.Size) -> Tensor:
    """Entries after a sequence's last page may hold anything."""
    unused = torch.arange(table.shape[1], device=table.device) * shape_k[1] >= lengths[:, None]
    exist = ((table >= 0) & (table < shape_k[0]) | unused).all()
    return _required(table, exist, "block_table names a page that k does not have")


def check_cache(used: Tensor, most: int, table: Tensor | None, shape_k: torch.Size) -> None:
    """Before a kernel reads a cache in place."""
    if kernels := _kernels_for(used):
        kernels.check_rows(used, most, table, shape_k[0], shape_k[1])
        return
    within(used, most, "seqlens_kv")
    if table is not None:
        pages(table, used, shape_k)


def _are_lengths(cu: Tensor, longest: int | None) -> Tensor:
    lengths = cu.long().diff()
    fits = lengths >= 0 if longest is None else (lengths >= 0) & (lengths <= longest)
    return fits.all() & (cu[0] == 0)


def _required(values: Tensor, condition: Tensor, message: str) -> Tensor:
    # On a CPU, Inductor may put an assertion among threads, where it would end the process.
    if torch.compiler.is_compiling() and values.is_cpu:
        from attn import library

        return library.require(values, condition, message)  # type: ignore[no-any-return]
    check(condition, message)
    return values


def _kernels_for(values: Tensor) -> ModuleType | None:
    if torch.compiler.is_compiling() or values.stride() != (1,):  # a compiler fuses the checks by itself
        return None
    return toolchain.guards_for(values)
