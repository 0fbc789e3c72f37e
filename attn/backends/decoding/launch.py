"""Launch the decoding kernel. Decoding mostly waits for the host, so little is left for each call."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn import torch_private
from attn.backends.base import NO_LSE, Forward
from attn.backends.decoding import kernel
from attn.backends.decoding.backend import MOST_SHARED
from attn.backends.keeping import may_keep
from attn.spec.call import Call

_BLOCK_ELEMENTS = 8192  # of k or of v. Two blocks of each must fit SM86's 99 KiB of shared memory.
_PROGRAMS_PER_MULTIPROCESSOR = 4
_LEAST_SPLIT = 128  # keys
_JOIN_COST = 32  # keys that could be read in the time that it takes to join one split


def check_toolchain(device: torch.device) -> None:
    """Triton needs a C compiler, and an assembler that knows this GPU. An empty grid launches nothing."""
    with torch.cuda.device(device):
        kernel.nothing[(0,)](0, enable_fp_fusion=True)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    call: Call,
    used_kv: Tensor | None = None,
    block_table: Tensor | None = None,
    attn_mask: Tensor | None = None,
) -> Launch | None:
    """None unless the strides let the kernel load 16 bytes at a time."""
    (q_row, _, q_head, q_step), (*of_k, k_step), (*of_v, v_step) = q.stride(), k.stride(), v.stride()
    if math.gcd(q_row, q_head, *of_k, *of_v) % 8 or not q_step == k_step == v_step == 1:
        return None
    strides = tuple([stride // 8 for stride in (q_row, q_head, *of_k, *of_v)])
    row = head = key = 0
    if attn_mask is not None:
        (rows, heads, _, keys), (row, head, _, key) = attn_mask.shape, attn_mask.stride()
        row, head, key = row * (rows > 1), head * (heads > 1), key * (keys > 1)
    others = (row, head, key, 0 if block_table is None else block_table.stride(0), k.shape[0])
    return Launch(_configured(call, head != 0), call, strides + others, (used_kv, block_table, attn_mask))


class Launch:
    """One call, which may be repeated on other tensors with the same strides, on the same stream."""

    __slots__ = ("_addresses", "_call", "_configuration", "_numbers", "_shape", "_stream", "_tensors")

    def __init__(
        self,
        configuration: _Configuration,
        call: Call,
        strides: tuple[int, ...],
        optional: tuple[Tensor | None, ...],
    ) -> None:
        device, stream = call.device, torch_private.current_stream(call.device)
        parts = torch.empty(configuration.parts, dtype=torch.float32, device=device)
        if may_keep(device):
            counts = _kept_counts(device, stream)
        else:
            counts = torch.zeros(
                configuration.programs if configuration.parts else 0, dtype=torch.int32, device=device
            )
        self._call, self._configuration, self._stream = call, configuration, stream
        self._shape = (call.extent.batch, 1, call.heads_q, call.dim_v)
        self._tensors = *optional, parts, counts
        self._addresses = [None if x is None else x.data_ptr() for x in self._tensors]
        self._numbers = strides + configuration.numbers

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Forward | None:
        """None unless the tensors start on 16-byte boundaries. Only their memory counts, not their axes."""
        at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (at_q | at_k | at_v) & 15:
            return None
        out, (variant, programs, splits, _, _) = q.new_empty(self._shape), self._configuration
        lse = None
        if self._call.needs_lse:
            lse = q.new_empty((self._shape[0], self._shape[2], 1), dtype=torch.float32)
        if (compiled := variant.compiled) is None:
            tensors = (q, k, v, out, lse, *self._tensors)
            stages = 5 if self._call.page_size else 3  # two more fetch the table ahead of the keys
            variant.compiled = kernel.attend[programs, splits](
                *tensors, *self._numbers, num_stages=stages, enable_fp_fusion=True, **kernel.ASSERTING
            )
        else:  # as Triton launches it, once it has found it by looking at every argument
            compiled.run(
                *(programs, splits, 1, self._stream, compiled.function, compiled.packed_metadata),
                *(None, None, None),  # for a profiler's hooks
                *(at_q, at_k, at_v, out.data_ptr(), None if lse is None else lse.data_ptr()),
                *self._addresses,
                *self._numbers,
            )
        return out, NO_LSE if lse is None else lse, None


class _Variant:
    compiled: Any = None


class _Configuration(NamedTuple):
    variant: _Variant
    programs: int  # for each split
    splits: int
    parts: int  # elements
    numbers: tuple[Any, ...]  # the kernel's arguments from `keys` on


@functools.lru_cache(maxsize=4096)
def _configured(call: Call, mask_by_head: bool) -> _Configuration:
    group, keys = call.heads_q // call.heads_kv, call.extent.max_kv
    shared = 1 if mask_by_head else min(group, MOST_SHARED)
    programs = call.extent.batch * call.heads_kv * -(-group // shared)
    reach = keys if call.left is None else min(call.left + 1, keys)
    useful = min(reach // _LEAST_SPLIT, math.isqrt(reach // _JOIN_COST))
    splits = max(1, min(-(-_wanted_programs(call.device) // programs), useful))
    width_qk, width_v = (max(16, _power_of_two(dim)) for dim in (call.dim_qk, call.dim_v))
    block = min(128, _BLOCK_ELEMENTS // max(width_qk, width_v))
    lowest = None if call.mask_dtype in (None, torch.bool) else torch.finfo(call.mask_dtype).min / 2
    joined = min(32, _BLOCK_ELEMENTS // (_power_of_two(shared) * width_v))
    block_in_page = call.page_size > 0 and call.page_size % block == 0 and call.left is None
    constants = (
        *(call.heads_q, group, shared, call.dim_qk, call.dim_v, MOST_SHARED, width_qk, width_v, block),
        *(call.page_size, block_in_page, lowest, call.softcap != 0, joined, _power_of_two(shared)),
    )
    given = (call.device, call.dtype, call.mask_dtype, "used_kv" in call.optional, call.needs_lse)
    parts = (
        0 if splits == 1 else call.extent.batch * call.heads_q * splits * (call.dim_v + 2)
    )  # with an LSE and a level
    numbers = (keys, reach, call.scale, call.softcap, *constants)
    return _Configuration(_variant(*given, *constants), programs, splits, parts, numbers)


@functools.cache
def _variant(*compiled_for: object) -> _Variant:
    return _Variant()


@functools.lru_cache(maxsize=64)
def _kept_counts(device: torch.device, stream: int) -> Tensor:
    """Each launch leaves them at zero. A call with more programs than these is not split."""
    return torch.zeros(_wanted_programs(device), dtype=torch.int32, device=device)


@functools.cache
def _wanted_programs(device: torch.device) -> int:
    return _PROGRAMS_PER_MULTIPROCESSOR * int(torch.cuda.get_device_properties(device).multi_processor_count)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
