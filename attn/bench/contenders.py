"""The ways of computing one shape's attention, all from the same tensors to the same layout."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import attn
from attn import torch_private
from attn.backends import BACKENDS
from attn.backends.base import Backend
from attn.bench import direct
from attn.bench.direct import Declined
from attn.bench.records import AUTOMATIC, BUNDLED_FLASH, FORCED, TORCH_DEFAULT, Trial
from attn.spec.call import Call, Extent, gpu_of


class Contender(NamedTuple):
    run: Callable[[], Sequence[Tensor]]  # the output, and in training the three gradients
    context: Callable[[], contextlib.AbstractContextManager[Any]]  # entered outside what is timed


def names(*, forced: bool, others: bool) -> list[str]:
    installed = [name for name, each in BACKENDS.items() if name != "math" and each.installed_version()]
    called = [name for name in installed if name != "triton"]  # that kernel is attn's own
    return [FORCED + name for name in installed] * forced + [AUTOMATIC, *called, TORCH_DEFAULT] * others


class Inputs:
    def __init__(self, trial: Trial, device: torch.device) -> None:
        shape = self.shape = trial.shape
        self.training = trial.training
        generator = torch.Generator(device).manual_seed(0)

        def random(*sizes: int) -> Tensor:
            return torch.randn(*sizes, generator=generator, device=device, dtype=getattr(torch, shape.dtype))

        queries, keys = zip(*shape.sequences, strict=True)
        rows_q = (sum(queries),) if shape.packed else (shape.batch, shape.length)
        rows_k = (sum(keys),) if shape.packed else (shape.batch, shape.keys or shape.length)
        self.left = None if shape.window is None else shape.window - 1
        self.options: dict[str, Any] = {"causal": shape.causal}
        if self.left is not None or shape.ahead:
            self.options["window_size"] = (self.left, shape.right)
        if shape.page_size:
            pages = -(-(shape.keys or max(keys)) // shape.page_size)
            rows_k = (len(keys) * pages, shape.page_size)
            scattered = torch.randperm(rows_k[0], generator=generator, device=device, dtype=torch.int32)
            self.options["block_table"] = scattered.view(-1, pages)
        kv_heads, value_dim = shape.kv_heads or shape.heads, shape.value_dim or shape.dim
        sizes = [(*rows_q, shape.heads, shape.dim), *((*rows_k, kv_heads, x) for x in (shape.dim, value_dim))]
        q, k, v = (random(*each).requires_grad_(trial.training) for each in sizes)
        self.qkv = q, k, v
        self.dout = random(*rows_q, shape.heads, value_dim)
        self.cu_q, self.cu_k = (_integers([0, *accumulate(each)], device) for each in (queries, keys))
        if shape.is_cache:
            self.options["seqlens_kv"] = _integers(keys, device)
            if shape.packed:
                self.options.update(qkv_format="thd", cu_seqlens_q=self.cu_q, max_seqlen_q=shape.longest)
        elif shape.packed:
            packing = attn.Packing(seqlens_q=queries, seqlens_kv=shape.key_lengths or None, device=device)
            self.options.update(qkv_format="thd", packing=packing)
        scalars = {"softcap": shape.softcap, "dropout_p": shape.dropout, "deterministic": shape.deterministic}
        self.extras: dict[str, Any] = {name: value for name, value in scalars.items() if value}
        if shape.sinks:
            self.extras["sinks"] = random(shape.heads)
        if shape.alibi:
            self.extras["alibi_slopes"] = 2 ** (
                -8 * torch.arange(1, shape.heads + 1, device=device) / shape.heads
            )
        if shape.mask:
            axes = zip("bhqk", (shape.batch, shape.heads, queries[0], keys[0]), strict=True)
            self.extras["attn_mask"] = random(*(size if axis in shape.mask else 1 for axis, size in axes))
        self.options |= self.extras

    @property
    def call(self) -> Call:
        """Without its optional tensors."""
        shape, (q, k, v) = self.shape, self.qkv
        extent = Extent.dense(shape.batch, shape.length, shape.keys or shape.length)
        if shape.packed:
            extent = Extent.of_lengths(*zip(*shape.sequences, strict=True))
        sizes = (shape.heads, k.shape[-2], shape.dim, v.shape[-1])
        call = Call(q.device, gpu_of(q.device), q.dtype, extent, *sizes, 1 / math.sqrt(shape.dim))
        call = call._replace(
            softcap=shape.softcap, dropout_p=shape.dropout, deterministic=shape.deterministic
        )
        return call._replace(needs_grad=self.training).fit(extent, self.left, shape.right)

    def without_dropout(self) -> Inputs:
        """The same tensors, for a result that can be checked."""
        other = copy.copy(self)
        other.options, other.extras = (
            {name: value for name, value in each.items() if name != "dropout_p"}
            for each in (self.options, self.extras)
        )
        return other

    def contender(self, name: str) -> Contender:
        backend = name.removeprefix(FORCED)
        if backend in BACKENDS:
            _require_service(BACKENDS[backend], self.call)
            if not self.shape.is_rankable:
                reasons = attn.explain(*self.qkv, **self.options, backend=backend).rejected.get(backend)
                if reasons:
                    raise Declined("; ".join(reasons))
        forward, qkv, dout = self._forward(name), self.qkv, self.dout

        def infer() -> tuple[Tensor, ...]:
            return (direct.first(forward(*qkv)),)

        def train() -> tuple[Tensor, ...]:
            (out,) = infer()
            return out, *torch.autograd.grad(out, qkv, dout)

        context = partial(sdpa_kernel, direct.TORCH_KERNELS[name]) if name in direct.TORCH_KERNELS else None
        return Contender(train if self.training else infer, context or contextlib.nullcontext)

    def _forward(self, name: str) -> Callable[..., Any]:
        if name.startswith(AUTOMATIC):
            backend = None if name == AUTOMATIC else name.removeprefix(FORCED)
            return partial(attn.attention, backend=backend, **self.options)
        if name.startswith("fa"):
            return self._flash_attention(name)
        call, shape = self.call, self.shape
        lacking = [
            *sorted(self.extras.keys() - {"dropout_p", "attn_mask"}),
            *["block_table"] * bool(shape.page_size),
        ]
        if lacking:
            raise Declined(f"PyTorch's attention takes no {lacking[0]}")
        other_mask = call.windowed or (call.causal and (call.extent.surplus_q or shape.mask))
        if not (call.extent.packed or shape.is_cache or other_mask):
            return partial(
                direct.sdpa, causal=call.causal, grouped=call.heads_q != call.heads_kv, **self.extras
            )
        plain = call.dtype.itemsize == 2 and call.dim_qk == call.dim_v and not shape.mask
        if name == BUNDLED_FLASH and call.gpu is not None and plain:
            return self._bundled_flash(call)
        raise Declined("scaled_dot_product_attention has no lengths, window or bottom-right mask")

    def _flash_attention(self, name: str) -> Callable[..., Any]:
        shape, keywords = self.shape, {"causal": self.shape.causal, **self.extras}
        if sides := self.options.get("window_size"):
            keywords["window_size"] = tuple(-1 if side is None and name != "fa4" else side for side in sides)
        if shape.packed:
            keywords.update(cu_seqlens_q=self.cu_q, max_seqlen_q=shape.longest)
        if shape.page_size:
            keywords["block_table"] = self.options["block_table"]
        longest_keys = max(keys for _, keys in shape.sequences)
        if shape.is_cache and name == "fa4":
            entry, lengths = (
                "varlen_func",
                {"seqused_k": self.options["seqlens_kv"], "max_seqlen_k": longest_keys},
            )
        elif shape.is_cache and not (shape.packed and name == "fa2"):
            entry, lengths = "with_kvcache", {"cache_seqlens": self.options["seqlens_kv"]}
        elif shape.packed:
            entry, lengths = "varlen_func", {"cu_seqlens_k": self.cu_k, "max_seqlen_k": longest_keys}
        else:
            entry, lengths = "func", {}
        return direct.by_keywords(getattr(direct.library(name), f"flash_attn_{entry}"), keywords | lengths)

    def _bundled_flash(self, call: Call) -> Callable[..., Any]:
        """The differentiable op beneath `torch.nn.attention.varlen`, which also takes dense input."""
        if self.shape.is_cache:
            if self.shape.length > 1 or call.windowed:
                raise Declined("only one query with no window is timed over a cache")
            step = direct.over_cache(BUNDLED_FLASH, *self.qkv, self.options["seqlens_kv"])
            return lambda q, k, v: step()
        offsets = (self.cu_q, self.cu_k) if call.extent.packed else (None, None)
        dropout = self.extras.get("dropout_p", 0.0)
        arguments = (*offsets, call.extent.max_q, call.extent.max_kv, dropout, call.causal, False)
        sides = {"window_size_left": call.left, "window_size_right": call.right} if call.windowed else {}
        window = {name: -1 if side is None else side for name, side in sides.items()}
        op = torch_private.flash_forward
        return lambda q, k, v: op(q, k, v, *arguments, **window)


def _integers(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _require_service(backend: Backend, call: Call) -> None:
    """A broken install is a failure: left out quietly, it would flatter every ratio."""
    if reasons := backend.general_refusals(call):
        raise Declined("; ".join(reasons))
    if not backend.status.usable:
        raise attn.BackendError(backend.status.reason)
    if reasons := backend.refusals(call):
        raise Declined("; ".join(reasons))
