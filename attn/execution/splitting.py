"""Cut a call that is too large for one launch into parts, by sequences and then by heads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.backends.base import Capacity
from attn.errors import BackendError
from attn.spec.call import Call, Offsets
from attn.spec.operands import Operands, cut_mask

_PrefixSums: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]


class Part(NamedTuple):
    """Slices of the first axis, which holds a dense batch's rows or a packed one's tokens, and of heads."""

    queries: slice
    keys: slice
    heads_q: slice
    heads_kv: slice
    call: Call
    offsets: Offsets | None
    sequences: slice

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.queries, ..., self.heads_q, :]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.keys, ..., self.heads_kv, :]

    def of_lse(self, lse: Tensor) -> Tensor:
        return lse.mT[self.queries, ..., self.heads_q].mT

    def of_mask(self, mask: Tensor) -> Tensor:
        return cut_mask(mask, self.sequences, self.heads_q)

    def of_operands(self, operands: Operands) -> Operands:
        q, k, v, used_kv, table, sinks, slopes, mask = operands
        assert table is None, "pages are gathered before a call is split"
        assert sinks is None, "they are added to the whole"
        if slopes is not None:
            slopes = (slopes if slopes.dim() == 1 else slopes[self.sequences])[..., self.heads_q]
        return Operands(
            self.of_queries(q),
            self.of_keys(k),
            self.of_keys(v),
            used_kv=None if used_kv is None else used_kv[self.keys],
            alibi_slopes=slopes,
            attn_mask=None if mask is None else self.of_mask(mask),
        )


def must_split(capacity: Capacity, operands: Operands, call: Call) -> bool:
    extent = call.extent
    if extent.packed:
        tokens = operands.q.shape[0], operands.k.shape[0]
    else:
        tokens = extent.batch * extent.max_q, extent.batch * extent.max_kv
    if call.page_size:  # kernels address pages in 64 bits
        tokens = tokens[0], 0
    return not capacity.holds(call, extent.batch, tokens, (call.heads_q, call.heads_kv))


def split(capacity: Capacity, call: Call, offsets: Offsets | None) -> Iterator[Part]:
    """Depends on sizes alone, so backward gets forward's parts whatever strides its tensors have."""
    sums = _prefix_sums(call, offsets)
    group = call.heads_q // call.heads_kv
    pending = [(range(call.extent.batch), range(call.heads_q))]
    while pending:
        sequences, heads = pending.pop()
        heads_kv = range(heads.start // group, (heads.stop - 1) // group + 1)
        queries, keys = (cu[sequences.stop] - cu[sequences.start] for cu in sums)
        if capacity.holds(call, len(sequences), (queries, keys), (len(heads), len(heads_kv))):
            yield _part(call, sums, sequences, heads, heads_kv)
        elif len(sequences) > 1 and len(heads) <= capacity.heads:
            middle = len(sequences) // 2
            pending += [(sequences[middle:], heads), (sequences[:middle], heads)]
        elif len(heads) > 1:
            middle = len(heads_kv) // 2 * group or len(heads) // 2  # whole groups, while there are several
            pending += [(sequences, heads[middle:]), (sequences, heads[:middle])]
        else:
            raise BackendError(f"one head of {queries} queries over {keys} keys is too large for a launch")


def _prefix_sums(call: Call, offsets: Offsets | None) -> _PrefixSums:
    if offsets is None:
        rows = range(call.extent.batch + 1)
        return tuple(n * call.extent.max_q for n in rows), tuple(n * call.extent.max_kv for n in rows)
    if offsets.host_q is not None and offsets.host_kv is not None:
        return offsets.host_q, offsets.host_kv
    if call.gpu is not None and torch.cuda.is_current_stream_capturing():
        raise BackendError(
            f"this batch of {call.extent.batch} sequences is too large for one launch, and splitting it "
            "needs its offsets on the host: build an attn.Packing before capturing"
        )
    return tuple(offsets.cu_q.tolist()), tuple(offsets.cu_kv.tolist())


def _part(call: Call, sums: _PrefixSums, sequences: range, heads: range, heads_kv: range) -> Part:
    start, stop = sequences.start, sequences.stop
    if call.extent.packed:
        queries, keys = (slice(cu[start], cu[stop]) for cu in sums)
        cu_q, cu_kv = ([n - cu[start] for n in cu[start : stop + 1]] for cu in sums)
        offsets = Offsets.from_host(cu_q, cu_kv, call.device)
        extent = offsets.extent
    else:
        queries = keys = slice(start, stop)
        offsets, extent = None, call.extent._replace(batch=len(sequences))
    call = call._replace(heads_q=len(heads), heads_kv=len(heads_kv)).fit(extent, call.left, call.right)
    by_head = slice(heads.start, heads.stop), slice(heads_kv.start, heads_kv.stop)
    return Part(queries, keys, *by_head, call, offsets, slice(start, stop))
