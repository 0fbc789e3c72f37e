"""Check lengths and block tables on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn.spec.lengths import Lengths, Packing, RawLengths, as_packing
from attn.spec.operands import Operands
from attn.spec.optional import check_slopes_batch
from attn.spec.pages import check_page_lengths, check_page_numbers


def checked_packing(lengths: Lengths, operands: Operands) -> Packing:
    """Read the lengths, if they may be read, and check them against the tensors' sizes."""
    q, k, table = operands.q, operands.k, operands.block_table
    packing = as_packing(lengths, q.device)
    if packing.device != q.device:
        raise ValueError(
            f"packing is on {packing.device} and q is on {q.device}; build it with device=q.device"
        )
    check_slopes_batch(operands.alibi_slopes, len(packing.packed_sides()[0].cu) - 1)
    if table is None:
        packing.check_rows(q.shape[:-2], k.shape[:-2])
    else:
        check_page_lengths(packing, q.shape[:-2], table, k.shape[1])
    return packing


def begin_check(raw: RawLengths, operands: Operands) -> Callable[[], None]:
    """Start bringing `raw` to the host. What is returned waits for that alone, and raises if it is wrong.

    A cache's lengths must be known to number its rows.
    """
    q, k, table = operands.q, operands.k, operands.block_table
    rows_q, rows_kv = q.shape[:-2], k.shape[:-2]
    tensors = {id(x): x for x in (*raw, table) if isinstance(x, Tensor)}
    copies = {key: x.to("cpu", non_blocking=True) for key, x in tensors.items()}
    arrived = torch.cuda.current_stream(q.device).record_event()

    def finish() -> None:
        arrived.synchronize()
        on_host: dict[str, Any] = {name: copies.get(id(x), x) for name, x in raw.given().items()}
        if (lengths := _fitting_cache_lengths(on_host, operands.room())) is None:
            packing = Packing(**on_host, device="cpu")
            if table is None:
                packing.check_rows(rows_q, rows_kv)
            else:
                lengths = check_page_lengths(packing, rows_q, table, rows_kv[1]).host_lengths
        if table is not None and lengths is not None:
            check_page_numbers(copies[id(table)], lengths, *rows_kv)

    return finish


def _fitting_cache_lengths(on_host: dict[str, Any], room: int) -> list[int] | None:
    """A step's lengths, if they are plainly right. The GPU would be idle while a Packing was built."""
    if on_host.keys() - {"max_seqlen_kv"} != {"seqlens_kv"}:
        return None
    lengths: list[int] = on_host["seqlens_kv"].tolist()
    longest = min(room, on_host.get("max_seqlen_kv", room))
    fits = lengths and min(lengths) >= 0 and max(lengths) <= longest and sum(lengths) < 2**31
    return lengths if fits else None
