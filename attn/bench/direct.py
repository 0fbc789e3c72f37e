"""Each library called as its own users call it. All go from the same tensors to the same layout."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attn
from attn import compat, torch_private
from attn.backends import BACKENDS
from attn.bench.records import AUTOMATIC, BUNDLED_FLASH

TORCH_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, BUNDLED_FLASH: SDPBackend.FLASH_ATTENTION}
_MODULES = {"fa2": "flash_attn", "fa3": "flash_attn_interface", "fa4": "flash_attn.cute.interface"}
_SPELLINGS = {"sinks": "learnable_sink", "block_table": "page_table"}
# From a batch's lengths, q, k, v and the output's gradient, to a layer that gives the output and gradients.
PaddedWay: TypeAlias = Callable[..., Callable[[], Sequence[Tensor]]]


class Declined(Exception):
    """The contender does not serve this shape."""


def flash_libraries(device: torch.device) -> list[str]:
    """Those that take packed input on this device."""
    installed = [name for name in _MODULES if BACKENDS[name].installed_version()]
    return [*installed, BUNDLED_FLASH] if device.type == "cuda" else []


def library(name: str) -> ModuleType:
    module = _MODULES[name]
    if name == "fa3" and importlib.util.find_spec(module) is None:
        module = f"flash_attn_3.{module}"
    return importlib.import_module(module)


def first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def by_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    """From attn's names to those of one of FlashAttention's functions."""
    parameters, spelt = inspect.signature(function).parameters, {}
    for name, value in keywords.items():
        spelling = name if name in parameters else _SPELLINGS.get(name, name)
        if spelling not in parameters:
            raise Declined(f"its {function.__name__} takes no {name}")
        spelt[spelling] = value
    return partial(function, **spelt)


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, grouped: bool, **options: Any) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    try:
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped, **options)
    except RuntimeError as error:
        if str(error).startswith(("No available kernel", "No viable backend")):  # it was held to one
            raise Declined("scaled_dot_product_attention does not offer this kernel for it") from None
        raise
    return out.transpose(1, 2)


def with_gradients(
    forward: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = first(forward(*inputs))
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def dense_causal(name: str) -> Callable[..., Any]:
    def held_to_one_kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(TORCH_KERNELS[name]):
            return sdpa(q, k, v, causal=True, grouped=False)

    return (
        held_to_one_kernel if name in TORCH_KERNELS else partial(library(name).flash_attn_func, causal=True)
    )


def packed_causal(name: str) -> Callable[..., Tensor]:
    """A function of q, k, v, the offsets and the longest length. attn is called through `attn.compat`."""
    if name == BUNDLED_FLASH:
        return lambda q, k, v, cu, n: torch_private.flash_forward(q, k, v, cu, cu, n, n, 0.0, True, False)[0]
    varlen = (compat if name == AUTOMATIC else library(name)).flash_attn_varlen_func
    return lambda q, k, v, cu, n, **more: first(
        varlen(q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=n, max_seqlen_k=n, causal=True, **more)
    )


def over_cache(name: str, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Callable[[], Tensor]:
    """One query a row."""
    if name == AUTOMATIC:
        return partial(attn.attention, q, k, v, seqlens_kv=lengths)
    if name == BUNDLED_FLASH:
        rows, room = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), k.shape[1]
        packed = (q[:, 0], k.flatten(0, 1), v.flatten(0, 1), rows, rows * room, 1, room, 0.0, False, False)
        return lambda: torch_private.flash_forward(*packed, seqused_k=lengths)[0][:, None]
    if name == "fa4":
        varlen = library(name).flash_attn_varlen_func
        return lambda: first(varlen(q, k, v, seqused_k=lengths))
    return partial(library(name).flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths)


def over_pages(
    name: str, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor
) -> Callable[[], Tensor]:
    if name == AUTOMATIC:
        return partial(attn.attention, q, k, v, seqlens_kv=lengths, block_table=table)
    if name == BUNDLED_FLASH:
        raise Declined("it takes no pages")
    if name == "fa4":
        varlen = library(name).flash_attn_varlen_func
        return lambda: first(varlen(q, k, v, seqused_k=lengths, page_table=table))
    pages = {"block_table" if name == "fa2" else "page_table": table}
    return partial(library(name).flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, **pages)


def padded_ways(libraries: Sequence[str], device: torch.device) -> dict[str, PaddedWay]:
    """Only attn's way and unpadding give right results whatever the padding holds."""
    ways: dict[str, PaddedWay] = {AUTOMATIC: _through_attn}
    for name in dict.fromkeys([*libraries, BUNDLED_FLASH, *["cudnn"] * (device.type == "cuda")]):
        ways[f"{name} over the padding"] = partial(_over_the_padding, name)
    for name in libraries:
        ways[f"{name} unpadded"] = partial(_unpadded, name)
        if name in ("fa3", "fa4"):
            ways[f"{name} in place"] = partial(_in_place, name)
    return ways


def _through_attn(lengths: list[int], *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    packing = attn.Packing(seqlens_q=lengths, seqlens_kv=lengths, device=tensors[0].device)
    return partial(with_gradients, partial(attn.attention, causal=True, packing=packing), *tensors)


def _over_the_padding(name: str, lengths: list[int], *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """Under a causal mask, no real token sees the padding to its right."""
    return partial(with_gradients, dense_causal(name), *tensors)


def _rows(lengths: list[int], x: Tensor, real: bool) -> Tensor:
    is_real = torch.arange(x.shape[1], device=x.device) < torch.tensor(lengths, device=x.device)[:, None]
    return (is_real == real).flatten().nonzero().flatten()


def _unpadded(name: str, lengths: list[int], *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """As FlashAttention's `bert_padding` goes about it."""
    like, varlen = tensors[0], packed_causal(name)
    real = _rows(lengths, like, real=True)
    cu = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=like.device)

    def layer() -> Sequence[Tensor]:
        packed = (x.flatten(0, 1).index_select(0, real) for x in tensors)
        results = with_gradients(lambda q, k, v: varlen(q, k, v, cu, max(lengths)), *packed)
        return [torch.zeros_like(like).flatten(0, 1).index_put_((real,), x).view_as(like) for x in results]

    return layer


def _in_place(name: str, lengths: list[int], *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """The kernel stops at each row's length, and leaves the padded rows of its results to be cleared."""
    like, varlen = tensors[0], packed_causal(name)
    padded, room = _rows(lengths, like, real=False), like.shape[1]
    used = torch.tensor(lengths, dtype=torch.int32, device=like.device)
    cu = torch.arange(len(like) + 1, dtype=torch.int32, device=like.device) * room

    def layer() -> Sequence[Tensor]:
        results = with_gradients(
            lambda q, k, v: varlen(q, k, v, cu, room, seqused_q=used, seqused_k=used),
            *(x.flatten(0, 1) for x in tensors),
        )
        return [x.index_fill_(0, padded, 0).view_as(like) for x in results]

    return layer
