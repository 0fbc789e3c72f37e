"""The ways of computing one shape's attention, all from the same tensors to the same layout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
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
    return [FORCED + name for name in installed] * forced + [AUTOMATIC, *installed, TORCH_DEFAULT] * others


class Inputs:
    def __init__(self, trial: Trial, device: torch.device) -> None:
        shape = self.shape = trial.shape
        self.training = trial.training
        generator = torch.Generator(device).manual_seed(0)

        def random(length: int, heads: int) -> Tensor:
            tokens = (sum(shape.packed),) if shape.packed else (shape.batch, length)
            return torch.randn(
                *tokens, heads, shape.dim, generator=generator, device=device, dtype=torch.bfloat16
            )

        sides = [
            (shape.length, shape.heads),
            *2 * [(shape.keys or shape.length, shape.kv_heads or shape.heads)],
        ]
        self.qkv = tuple(random(*side).requires_grad_(trial.training) for side in sides)
        self.dout = random(*sides[0])
        self.left = None if shape.window is None else shape.window - 1
        self.options: dict[str, Any] = {"causal": shape.causal}
        if self.left is not None:
            self.options["window_size"] = (self.left, 0)
        if shape.packed:
            packing = attn.Packing(seqlens_q=shape.packed, device=device)
            self.options.update(qkv_format="thd", packing=packing)
            self.cu = packing.packed_sides()[0].cu

    @property
    def call(self) -> Call:
        shape, (q, k, _) = self.shape, self.qkv
        extent = Extent.dense(shape.batch, *shape.sequences[0])
        if shape.packed:
            extent = Extent.of_lengths(shape.packed, shape.packed)
        sizes = (shape.heads, k.shape[-2], shape.dim, shape.dim)
        call = Call(q.device, gpu_of(q.device), q.dtype, extent, *sizes, 1 / math.sqrt(shape.dim))
        return call._replace(needs_grad=self.training).fit(extent, self.left, 0 if shape.causal else None)

    def contender(self, name: str) -> Contender:
        backend = name.removeprefix(FORCED)
        if backend in BACKENDS:
            _require_service(BACKENDS[backend], self.call)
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
        call = self.call
        if not (call.extent.packed or call.windowed or (call.causal and call.extent.surplus_q)):
            return partial(direct.sdpa, causal=call.causal, grouped=call.heads_q != call.heads_kv)
        if name == BUNDLED_FLASH and call.gpu is not None:
            return self._bundled_flash(call)
        raise Declined("scaled_dot_product_attention has no packing, window or bottom-right mask")

    def _flash_attention(self, name: str) -> Callable[..., Any]:
        library = direct.library(name)
        mask = {key: value for key, value in self.options.items() if key in ("causal", "window_size")}
        if not self.shape.packed:
            return partial(library.flash_attn_func, **mask)
        longest = max(self.shape.packed)
        return partial(
            library.flash_attn_varlen_func,
            cu_seqlens_q=self.cu,
            cu_seqlens_k=self.cu,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            **mask,
        )

    def _bundled_flash(self, call: Call) -> Callable[..., Any]:
        """The differentiable op beneath `torch.nn.attention.varlen`, which also takes dense input."""
        cu = self.cu if call.extent.packed else None
        arguments = (cu, cu, call.extent.max_q, call.extent.max_kv, 0.0, call.causal, False)
        window = {"window_size_left": call.left, "window_size_right": call.right} if call.windowed else {}
        op = torch_private.flash_forward
        return lambda q, k, v: op(q, k, v, *arguments, **window)


def _require_service(backend: Backend, call: Call) -> None:
    """A broken install is a failure: left out quietly, it would flatter every ratio."""
    if reasons := backend.general_refusals(call):
        raise Declined("; ".join(reasons))
    if not backend.status.usable:
        raise attn.BackendError(backend.status.reason)
    if reasons := backend.refusals(call):
        raise Declined("; ".join(reasons))
