"""The backend for steps of decoding: its kernel reads a cache or its pages in place, under any mask."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends import toolchain
from attn.backends.base import (
    BASIC_FEATURES,
    Backend,
    Bound,
    Capacity,
    Forward,
    Gradients,
    distribution_version,
    tensor_core_limits,
)
from attn.spec.call import Call, Offsets
from attn.spec.operands import Operands

MOST_QUERIES, _MOST_HEADS = 16, 65535
# The kernel counts a row's keys, and the batch's blocks of keys, in 32 bits.
_MOST_KEYS, _MOST_KEYS_IN_BATCH = 2**29, 2**34


class Triton(Backend):
    name = "triton"
    features = BASIC_FEATURES | {"softcap", "used_kv", "block_table", "attn_mask"}
    needs_aligned = False  # it sees to that itself, and takes strides of zero

    def installed_version(self) -> str | None:
        return distribution_version("triton")

    def load(self, version: str) -> None:
        self._launch = importlib.import_module("attn.backends.decoding.launch")

    def limits(self, call: Call) -> Iterator[str]:
        yield from tensor_core_limits(call)
        if call.needs_grad:
            yield "has no backward"
        if call.extent.packed or not 1 <= call.extent.max_q <= MOST_QUERIES:
            yield f"takes only a dense batch with 1 to {MOST_QUERIES} queries in each sequence"
        elif call.extent.max_q > 1 and "attn_mask" in call.optional:
            yield "takes attn_mask only with one query in each sequence"
        if max(call.dim_qk, call.dim_v) > 256:
            yield f"takes head dimensions up to 256, got {call.dim_qk} and {call.dim_v}"
        if call.mask_dtype == torch.float64:
            yield "takes no additive attn_mask together with ALiBi and lengths"
        if call.heads_q > _MOST_HEADS:
            yield f"takes up to {_MOST_HEADS} heads, got {call.heads_q}"
        batch, keys = call.extent.batch, call.extent.max_kv
        if keys > _MOST_KEYS or batch * keys > _MOST_KEYS_IN_BATCH:
            yield f"takes up to 2^29 keys in a sequence and 2^34 in all, got {batch} sequences of {keys}"

    def installed_limits(self, call: Call) -> Iterator[str]:
        """Apart from `status`: Triton comes with PyTorch, so an image with no C compiler is not broken."""
        if problem := toolchain.problem(call.device):
            yield f"cannot build a kernel for this GPU: {problem}"

    def checks_cache(self, call: Call) -> bool:
        return call.gpu is not None

    def capacity(self, call: Call) -> Capacity | None:
        return None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        offsets: Offsets | None,
        used_kv: Tensor | None = None,
        block_table: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Forward:
        launch = self._launch.prepare(q, k, v, call, used_kv, block_table, attn_mask)
        if launch is None or (result := launch.run(q, k, v, used_kv, block_table, attn_mask)) is None:
            q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
            return self.forward(q, k, v, call, offsets, used_kv, block_table, attn_mask)
        return result  # type: ignore[no-any-return]

    def bound_to_layout(self, operands: Operands, call: Call) -> Bound | None:
        q, k, v, used_kv, block_table, _, _, attn_mask = operands
        if (launch := self._launch.prepare(q, k, v, call, used_kv, block_table, attn_mask)) is None:
            return None
        return lambda x, offsets: launch.run(x.q, x.k, x.v, x.used_kv, x.block_table, x.attn_mask)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
    ) -> Gradients:
        raise AssertionError("a call that needs gradients is declined")
