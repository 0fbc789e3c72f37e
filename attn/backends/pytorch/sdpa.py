"""PyTorch's own kernels: its bundled flash and its efficient kernel on a GPU, its flash kernel on a CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn import torch_private
from attn.backends.base import BASIC_FEATURES, Backend, Capacity, Forward, Gradients, Launch
from attn.backends.flash import cache, fa2_kernel
from attn.backends.flash.binding import signed_window
from attn.backends.pytorch import cpu_flash
from attn.backends.pytorch.bias import Bias, blind_rows
from attn.backends.pytorch.tiles import ROWS, Tile, TiledKernel
from attn.spec.call import Call, Offsets

_MASK_ENTRIES = 2**24


class Sdpa(Backend):
    name = "sdpa"
    features = BASIC_FEATURES | {"dropout_p", "used_kv", "alibi_slopes", "attn_mask", "mask_grad"}

    def installed_version(self) -> str:
        return str(torch.__version__)

    def limits(self, call: Call) -> Iterator[str]:
        if call.scale <= 0:
            yield f"needs a positive softmax_scale, got {call.scale}"
        if call.gpu is None:
            yield from _cpu_limits(call)
        elif not _suits_flash(call):
            yield from _efficient_limits(call)

    def capacity(self, call: Call) -> Capacity | None:
        if call.gpu is None or isinstance(_kernel(call), _GpuFlash):
            return super().capacity(call)
        # The efficient kernel has 32-bit strides, and is given a copy of the keys for every query head.
        copies = 1 if call.needs_grad else call.heads_q // call.heads_kv
        return Capacity(elements=(2**31 - 1) // copies, span=2**31 - 1)

    def bound(self, call: Call) -> Launch:
        has_own_mask = call.windowed or (call.causal and call.extent.surplus_q)
        if call.gpu is not None or call.extent.packed or has_own_mask:
            return super().bound(call)
        causal, scale, dim = call.causal, call.scale, call.dim_qk

        def launch(q: Tensor, k: Tensor, v: Tensor, offsets: Offsets | None) -> Forward:
            of_q, of_k, of_v = q.stride(), k.stride(), v.stride()
            if not (of_q[3] == of_k[3] == of_v[3] == 1 and min(of_q[1], of_k[1], of_v[1]) >= dim):
                return self.forward(q, k, v, call, offsets)
            out, lse = cpu_flash.forward(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal, scale
            )
            return out.transpose(1, 2), lse, None

        return launch

    def prefers_live_offsets(self, call: Call) -> bool:
        return "alibi_slopes" not in call.optional

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        offsets: Offsets | None,
        used_kv: Tensor | None = None,
        **optional: Tensor,
    ) -> Forward:
        kernel = _kernel(call)
        if used_kv is None:
            return kernel.forward(q, k, v, call, offsets, Bias.of(optional))
        return kernel.read_cache(q, k, v, call, used_kv, Bias.of(optional))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
        **optional: Tensor,
    ) -> Gradients:
        return _kernel(call).backward(dout, q, k, v, saved, call, offsets, Bias.of(optional))


@functools.lru_cache(maxsize=4096)
def _kernel(call: Call) -> _GpuFlash | TiledKernel:
    if call.gpu is None:
        return _CpuFlash()
    return _GpuFlash(call) if _suits_flash(call) else _Efficient()


def _suits_flash(call: Call) -> bool:
    if "alibi_slopes" in call.optional or "attn_mask" in call.optional:  # it is built without ALiBi
        return False
    # Its backward is deterministic only under PyTorch's global switch, which is not ours to set.
    return not (call.deterministic and call.needs_grad) and next(fa2_kernel.limits(call), None) is None


def _cpu_limits(call: Call) -> Iterator[str]:
    if call.device.type != "cpu":
        yield f"needs a CPU or a CUDA device, got {call.device.type}"
    if call.dropout_p:
        yield "has no dropout on a CPU"
    if call.mask_grad:
        yield "has no gradient for attn_mask on a CPU"
    if call.extent.packed and not call.extent.known:
        yield "takes no unread offsets on a CPU"
    if call.dim_v != call.dim_qk:
        yield f"needs equal key and value dimensions on a CPU, got {call.dim_qk} and {call.dim_v}"


def _efficient_limits(call: Call) -> Iterator[str]:
    if call.dtype == torch.float64:
        yield "has no float64 kernel on a GPU"
    if call.dtype == torch.bfloat16 and call.gpu is not None and call.gpu.sm < 80:
        yield "has no bfloat16 kernel before SM80"
    if call.dim_qk % 8 or call.dim_v % 8:
        yield f"needs head dimensions that are multiples of 8 on a GPU, got {call.dim_qk} and {call.dim_v}"
    if call.dropout_p:
        yield "has dropout only in its flash kernel, which cannot serve this call"
    # With a bias it can mask other sequences' keys, and leave rows blind.
    if not (call.extent.known or (call.extent.packed and "alibi_slopes" in call.optional)):
        yield "takes unread offsets only in its flash kernel, which cannot serve this call"


class _GpuFlash:
    def __init__(self, call: Call) -> None:
        extent = call.extent
        longest = fa2_kernel.packed_bounds(call) if extent.packed else (extent.max_q, extent.max_kv)
        self._arguments = (*longest, call.dropout_p, call.causal)
        self._keywords: dict[str, Any] = {}  # defaults are left out, as parsing each takes host time
        if call.scale != call.dim_qk**-0.5:
            self._keywords["scale"] = call.scale
        if call.windowed:
            self._keywords["window_size_left"], self._keywords["window_size_right"] = signed_window(call)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None, bias: Bias | None
    ) -> Forward:
        cu_q, cu_kv = (None, None) if offsets is None else offsets[:2]
        out, lse, rng_state, _, _ = torch_private.flash_forward(
            q, k, v, cu_q, cu_kv, *self._arguments, False, **self._keywords
        )
        return (
            out,
            fa2_kernel.lse_from_kernel(lse, call),
            rng_state.view(torch.int64) if call.dropout_p else None,
        )

    def read_cache(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, used_kv: Tensor, bias: Bias | None
    ) -> Forward:
        out, lse = cache.bundled_flash(q, k, v, call, used_kv)
        return out, fa2_kernel.lse_from_kernel(lse, call), None

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
        bias: Bias | None,
    ) -> Gradients:
        out, lse, seeds = saved
        rng_state = q.new_empty(2, dtype=torch.uint64) if seeds is None else seeds.view(torch.uint64)
        lse = fa2_kernel.lse_for_kernel(lse, call)
        cu = (None, None) if offsets is None else offsets[:2]
        dq, dk, dv = torch_private.flash_backward(
            dout, q, k, v, out, lse, *cu, *self._arguments, rng_state, rng_state, **self._keywords
        )
        return dq, dk, dv


class _CpuFlash(TiledKernel):
    """Takes a mask with any strides, so a masked block runs with its last row first."""

    fused = True

    def forward_tile(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile, call: Call) -> tuple[Tensor, Tensor]:
        q, k, v = _dense_rows(q), _dense_rows(k), _dense_rows(v)
        if tile.bias is not None:
            out, lse = cpu_flash.forward(q, k, v, False, call.scale, tile.bias)
            return _clear_blind_rows(out, lse, tile.bias)
        if tile.diagonals is None:
            return cpu_flash.forward(q, k, v, tile.causal, call.scale)
        bias = tile.last_row_first(_bias(tile.diagonals, call))
        out, lse = cpu_flash.forward(q.flip(2), k, v, False, call.scale, bias)
        return out.flip(2), lse.flip(2)

    def backward_tile(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: Tile, call: Call
    ) -> Gradients:
        bias = tile.bias
        if tile.diagonals is not None:
            bias = tile.last_row_first(_bias(tile.diagonals, call))
            dout, q, out, lse = (x.flip(2) for x in (dout, q, out, lse))
        dq, dk, dv = torch_private.cpu_flash_backward(
            *map(_dense_rows, (dout, q, k, v, out)), lse, 0.0, tile.causal, attn_mask=bias, scale=call.scale
        )
        return dq if tile.diagonals is None else dq.flip(2), dk, dv


class _Efficient(TiledKernel):
    """Takes (batch, length, heads, dim), as many key heads as query heads, and an LSE padded to 32 rows."""

    fused = True

    def rows_at_once(self, keys: int) -> int:
        """Its mask must be stored in full."""
        return max(32, min(ROWS, _MASK_ENTRIES // keys))

    def forward_tile(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch_private.efficient_forward(
            *self._inputs(q, k, v, tile, call),
            None,
            None,
            None,
            None,
            0.0,
            int(tile.causal),
            True,
            scale=call.scale,
        )
        out, lse = out.transpose(1, 2), lse[..., : q.shape[2]]
        return (out, lse) if tile.bias is None else _clear_blind_rows(out.to(call.dtype), lse, tile.bias)

    def backward_tile(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: Tile, call: Call
    ) -> Gradients:
        rows, no_seed = q.shape[2], torch.zeros((), dtype=torch.int64, device="cpu")
        dtype = call.dtype if tile.bias is None else tile.bias.dtype
        dq, dk, dv, dscores = torch_private.efficient_backward(
            dout.transpose(1, 2).to(dtype).contiguous(),
            *self._inputs(q, k, v, tile, call),
            out.transpose(1, 2).to(dtype).contiguous(),
            *(None, None, rows, k.shape[2]),
            pad(lse, (0, -rows % 32), value=math.inf).contiguous(),
            *(0.0, no_seed, no_seed, int(tile.causal), tile.dbias is not None),
            scale=call.scale,
            num_splits_key=1 if call.deterministic else None,
        )
        if tile.dbias is not None:
            tile.dbias.add_(dscores.float().sum_to_size(tile.dbias.shape))
        dk, dv = (x.unflatten(2, (call.heads_kv, -1)).sum(3, dtype=torch.float32) for x in (dk, dv))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    @staticmethod
    def _inputs(q: Tensor, k: Tensor, v: Tensor, tile: Tile, call: Call) -> tuple[Tensor | None, ...]:
        group = call.heads_q // call.heads_kv
        if group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        bias = tile.bias if (visible := tile.mask()) is None else _bias(visible, call)
        if bias is not None:
            q, k, v = q.to(bias.dtype), k.to(bias.dtype), v.to(bias.dtype)  # it takes one dtype for all
            if surplus := -(keys := bias.shape[-1]) % 16:  # rows must be aligned
                bias = pad(bias, (0, surplus))[..., :keys]
            bias = bias.expand(*q.shape[:3], -1)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias


def _clear_blind_rows(out: Tensor, lse: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """These kernels give such a row an LSE of 0."""
    blind = blind_rows(bias)
    return out.masked_fill_(blind[..., None], 0), lse.masked_fill(blind, -math.inf)


def _bias(visible: Tensor, call: Call) -> Tensor:
    return torch.zeros_like(visible, dtype=call.dtype).masked_fill_(~visible, -math.inf)


def _dense_rows(x: Tensor) -> Tensor:
    """The CPU kernel hands its inputs to BLAS, which needs rows that are dense and do not overlap."""
    strides = x.stride()
    return (
        x if strides[3] == 1 and strides[2] >= x.shape[3] else x.clone(memory_format=torch.contiguous_format)
    )
