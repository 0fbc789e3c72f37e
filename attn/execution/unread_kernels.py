"""The checks of `unread` that every layer makes, each as one launch of a Triton kernel."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn import torch_private
from attn.backends.decoding.kernel import ASSERTING

_compiled: dict[tuple[object, ...], Any] = {}


def check_offsets(cu: Tensor, longest: int, least_tokens: int, tokens: int) -> None:
    _launch(_offsets, 1, cu, None, cu.numel() - 1, longest, least_tokens, tokens)


def check_rows(used: Tensor, most: int, table: Tensor | None, pages: int, page_size: int) -> None:
    if rows := used.numel():
        _launch(_rows, rows, used, table, most, 0 if table is None else table.stride(0), pages, page_size)


def _launch(kernel: Any, programs: int, values: Tensor, table: Tensor | None, *numbers: int) -> None:
    """Triton looks at every argument to find the compiled kernel. Here that is done only once."""
    device = values.device
    kind = (kernel.fn, device, values.dtype, table is None)
    if (compiled := _compiled.get(kind)) is None or device.index != torch_private.current_device():
        with torch.cuda.device(device):
            _compiled[kind] = kernel[(programs,)](values, table, *numbers, **ASSERTING)
        return
    how = (torch_private.current_stream(device), compiled.function, compiled.packed_metadata)
    addresses = (values.data_ptr(), None if table is None else table.data_ptr())
    compiled.run(programs, 1, 1, *how, None, None, None, *addresses, *numbers)


@triton.jit(
    do_not_specialize=["batch", "longest", "least_tokens", "tokens"], do_not_specialize_on_alignment=["cu"]
)
def _offsets(cu, no_table, batch: tl.int64, longest: tl.int64, least_tokens: tl.int64, tokens: tl.int64):  # type: ignore[no-untyped-def]
    end = tl.load(cu + batch)
    covers = (tl.load(cu) == 0) & (end >= least_tokens) & (end <= tokens)
    tl.device_assert(covers, "attn: cu_seqlens does not fit the number of tokens")
    for first in range(0, batch, 1024):
        index = first + tl.arange(0, 1024)
        length = tl.load(cu + index + 1, index < batch, 0).to(tl.int64) - tl.load(
            cu + index, index < batch, 0
        )
        tl.device_assert((length >= 0) & (length <= longest), "attn: cu_seqlens falls, or exceeds max_seqlen")


@triton.jit(
    do_not_specialize=["most", "table_row", "pages", "page_size"],
    do_not_specialize_on_alignment=["used", "table"],
)
def _rows(used, table, most: tl.int64, table_row: tl.int64, pages: tl.int64, page_size: tl.int64):  # type: ignore[no-untyped-def]
    length = tl.load(used + tl.program_id(0))
    tl.device_assert((length >= 0) & (length <= most), "attn: a cache's length or index is out of range")
    if table is not None:
        row, count = table + tl.program_id(0) * table_row, tl.cdiv(tl.minimum(length, most), page_size)
        for first in range(0, count, 512):
            column = first + tl.arange(0, 512)
            page = tl.load(row + column, column < count, 0)
            tl.device_assert(
                (page >= 0) & (page < pages), "attn: block_table names a page that k does not have"
            )
