"""Check a paged cache: k and v as (pages, page size, heads, dim), and a table of each sequence's pages."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from attn.spec.lengths import Packing
from attn.spec.sides import Side, check_dense, check_tokens


def check_page_lengths(packing: Packing, rows_q: Sequence[int], table: Tensor, page_size: int) -> Side:
    """Check it against q's leading axes and the table's shape. Returns the keys' side."""
    query, key = packing.q, packing.kv
    if key is None or key.starts is not None:
        raise ValueError(
            "block_table needs seqlens_kv, the number of keys in each sequence, and no starts_kv"
        )
    if len(rows_q) == 2 and query is not None:
        check_dense(query.as_seen(), rows_q[0], rows_q[1], "q")
    elif query is not None:
        check_tokens(query.as_seen(), rows_q[0], "q")
    elif len(rows_q) == 1:
        raise ValueError("block_table with qkv_format='thd' needs cu_seqlens_q or seqlens_q")
    key, (sequences, pages) = key.as_seen(), table.shape
    if len(key.cu) - 1 != sequences:
        raise ValueError(
            f"{key.argument} describes {len(key.cu) - 1} sequences, but block_table has {sequences}"
        )
    if key.host_cu is not None and key.longest is not None and key.longest > pages * page_size:
        raise ValueError(
            f"{key.argument} holds {key.longest}, but a row of block_table has {pages} pages of {page_size}"
        )
    return key


def check_page_numbers(table: Tensor, lengths: Sequence[int], pages: int, page_size: int) -> None:
    """For a table on the host. Entries after a sequence's last page may hold anything."""
    outside = (table < 0) | (table >= pages)
    if not outside.any():
        return
    firsts = torch.arange(table.shape[1], device="cpu") * page_size
    wrong = (outside & (firsts < torch.tensor(lengths, device="cpu")[:, None])).nonzero()
    if len(wrong):
        row, column = wrong[0].tolist()
        raise ValueError(f"block_table[{row}, {column}] is {table[row, column]}, but k has {pages} pages")
