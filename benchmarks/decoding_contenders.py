"""Each library's ways to decode one batch. What a server would work out once for a step is not timed."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from decoding_batches import MODELS, Batch
from torch import Tensor

import attn

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # from q, k and v
_FLASHINFER_PAGE = 16  # It takes only pages, so it sees a dense cache as these.
_FLASHINFER_GROUPS = (1, 2, 3, 4, 8)  # that its kernel without tensor cores takes


class Step(NamedTuple):
    batch: Batch
    lengths: Tensor
    table: Tensor | None


def of_attn(step: Step) -> list[Layer]:
    def layer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attn.attention(q, k, v, seqlens_kv=step.lengths, block_table=step.table, causal=True)

    return [layer]


def of_fa3(step: Step, schedule: Tensor | None = None) -> list[Layer]:
    fa3 = importlib.import_module("flash_attn_interface")
    given = {"cache_seqlens": step.lengths, "page_table": step.table, "scheduler_metadata": schedule}
    return [lambda q, k, v: fa3.flash_attn_with_kvcache(q, k, v, causal=True, **given)]


def of_planned_fa3(step: Step) -> list[Layer]:
    """With its schedule made ahead of the layers, which saves each a launch."""
    fa3, batch = importlib.import_module("flash_attn_interface"), step.batch
    sizes = (len(batch.lengths), batch.queries, batch.room, *MODELS[batch.model])
    schedule = fa3.get_scheduler_metadata(
        *sizes, step.lengths, page_size=batch.page_size or None, causal=True
    )
    return of_fa3(step, schedule)


def of_fa4(step: Step) -> list[Layer]:
    fa4 = importlib.import_module("flash_attn.cute.interface")
    given = {"seqused_k": step.lengths, "page_table": step.table, "causal": True, "num_splits": 0}
    return [lambda q, k, v: fa4.flash_attn_varlen_func(q, k, v, **given)[0]]


def of_flashinfer(step: Step) -> list[Layer]:
    """With tensor cores and without, each planned on the host for these very lengths."""
    flashinfer, batch = importlib.import_module("flashinfer"), step.batch
    heads, key_heads, dim = MODELS[batch.model]
    page_size, rows = batch.page_size or _FLASHINFER_PAGE, len(batch.lengths)
    table = step.table
    if table is None:
        table = torch.arange(rows * batch.room // page_size, dtype=torch.int32, device="cuda").view(rows, -1)
    counts = [math.ceil(length / page_size) for length in batch.lengths]
    pages = (
        _integers([0, *itertools.accumulate(counts)]),
        torch.cat([row[:count] for row, count in zip(table, counts, strict=True)]),
        _integers([(length - 1) % page_size + 1 for length in batch.lengths]),
    )
    sizes = (heads, key_heads, dim, page_size)

    def workspace() -> Tensor:
        return torch.zeros(2**30, dtype=torch.uint8, device="cuda")

    def through(wrapper: Any) -> Layer:
        def layer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = (k.view(-1, page_size, key_heads, dim), v.view(-1, page_size, key_heads, dim))
            return wrapper.run(q.flatten(0, 1), cache).view(q.shape)  # type: ignore[no-any-return]

        return layer

    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa2")
    starts = _integers([row * batch.queries for row in range(rows + 1)])
    prefill.plan(starts, *pages, *sizes, causal=batch.queries > 1, q_data_type=torch.bfloat16)
    if batch.queries > 1 or heads // key_heads not in _FLASHINFER_GROUPS:
        return [through(prefill)]
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace())
    decode.plan(*pages, *sizes, q_data_type=torch.bfloat16)
    return [through(prefill), through(decode)]


def _integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


LIBRARIES: dict[str, Callable[[Step], list[Layer]]] = {
    "attn": of_attn,
    "fa3": of_fa3,
    "fa3, planned": of_planned_fa3,
    "fa4": of_fa4,
    "flashinfer": of_flashinfer,
}
