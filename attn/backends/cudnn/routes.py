"""Which of cuDNN's three entrances a call takes, and the sizes that its plans are shared over."""

from __future__ import annotations

import enum
import functools
import os

from attn.spec.call import Call

_TILE = 128
_LONGEST_STEP = 16  # queries in one step of decoding, speculative steps included
_LINEAR_FROM = 16384
_ROUND = 1024
# A plan takes about 130 ms to build. From this many products on, one pass through a model's layers repays it.
_REPAYING_PRODUCTS = 2**39
# This experiment changes the layout in which PyTorch's op keeps the LSE. PyTorch reads it once, too.
_TORCH_OP_IS_ALTERED = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"


class Route(enum.Enum):
    TORCH = enum.auto()  # PyTorch's op: one plan for each exact shape, and the least host time
    DENSE = enum.auto()  # a frontend graph for one exact shape
    PACKED = enum.auto()  # a frontend graph that reads lengths on the device and serves a range of sizes


@functools.lru_cache(maxsize=4096)
def route(call: Call) -> Route:
    extent = call.extent
    if extent.packed or call.has_blind_rows or is_decode_step(call) or _needs_lengths(call):
        return Route.PACKED
    masked = call.causal or call.windowed
    deterministic = call.deterministic and call.needs_grad
    if (not masked or (call.causal and extent.square)) and not (deterministic or _TORCH_OP_IS_ALTERED):
        return Route.TORCH
    if masked and extent.surplus_q > 0:
        return Route.PACKED
    whole_tiles = extent.max_q % _TILE == 0 and extent.max_kv % _TILE == 0
    return Route.DENSE if whole_tiles or not has_packed_graphs(call) else Route.PACKED


def is_decode_step(call: Call) -> bool:
    """The next call is likely to have a few more keys, so a plan for this length would be used once."""
    extent = call.extent
    few_queries = extent.max_q <= _LONGEST_STEP and extent.max_q < extent.max_kv
    dense_inference = not (extent.packed or call.needs_grad)
    return dense_inference and few_queries and extent.max_kv != length_bucket(extent.max_kv)


def may_waste_a_plan(call: Call) -> bool:
    """Dense lengths that look like one batch's own, on a call too small to repay a plan that is used once.

    A length that someone chose is mostly a power of two, or a multiple of 1024. The data's seldom is.
    """
    extent = call.extent
    lengths = [extent.max_kv, *[extent.max_q] * (extent.max_q > _LONGEST_STEP)]
    if extent.packed or is_decode_step(call) or all(n % _ROUND == 0 or n.bit_count() == 1 for n in lengths):
        return False
    keys = extent.max_kv if call.left is None or call.right is None else call.left + call.right + 1
    return extent.batch * call.heads_q * extent.max_q * keys * call.dim_qk < _REPAYING_PRODUCTS


def has_packed_graphs(call: Call) -> bool:
    """On SM8x and SM12x, cuDNN's backward takes no packed LSE."""
    return call.gpu is not None and 9 <= call.gpu.capability[0] <= 11


def batch_bucket(batch: int) -> int:
    return _bucket(batch, 8)


def length_bucket(length: int) -> int:
    return _bucket(length, 512)


def _bucket(size: int, least: int) -> int:
    """Workspaces grow with the bucket, so doubling gives way to equal steps."""
    if size > _LINEAR_FROM:
        return -(-size // _LINEAR_FROM) * _LINEAR_FROM
    return max(least, 1 << (size - 1).bit_length())


def _needs_lengths(call: Call) -> bool:
    """Dense shapes that cuDNN gets right only when it is told each sequence's length."""
    extent = call.extent
    if extent.max_kv == 1 or (extent.max_q == 1 and (call.needs_grad or call.dropout_p > 0)):
        return True
    # On SM90, backward leaves half a tile of absent keys unmasked, and an LSE below -88 then gives NaN
    # (NVIDIA/cudnn-frontend, pull request 628). A causal mask hides those keys.
    hopper = call.gpu is not None and call.gpu.sm == 90
    return hopper and call.needs_grad and extent.max_kv % _TILE == _TILE // 2 and call.right != 0
