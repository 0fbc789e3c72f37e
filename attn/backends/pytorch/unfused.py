"""The `math` backend: attention from plain matrix products, on any device, for any call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from attn.backends.base import BASIC_FEATURES, Backend, Forward, Gradients
from attn.backends.pytorch.bias import Bias, blind_rows
from attn.backends.pytorch.tiles import Tile, TiledKernel
from attn.spec.call import Call, Offsets

# SplitMix64's increment and multipliers, as signed integers.
_GOLDEN, _MIX_1, _MIX_2 = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Unfused(Backend):
    name = "math"
    features = BASIC_FEATURES | {"dropout_p", "softcap", "used_kv", "alibi_slopes", "attn_mask", "mask_grad"}
    needs_aligned = False

    def installed_version(self) -> str:
        return str(torch.__version__)

    def limits(self, call: Call) -> Iterator[str]:
        if "used_kv" in call.optional and call.device.type != "cpu":
            yield "reads a cache in place only on a CPU"

    def capacity(self, call: Call) -> None:
        return None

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
        seeds = torch.randint(2**56, (2,), device=q.device) if call.dropout_p else None
        with _without_autocast(call.device):
            if used_kv is not None:
                return _Products(None).read_cache(q, k, v, call, used_kv, Bias.of(optional))
            out, lse, _ = _Products(seeds).forward(q, k, v, call, offsets, Bias.of(optional))
        return out, lse, seeds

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
        with _without_autocast(call.device):
            return _Products(saved[2]).backward(dout, q, k, v, saved, call, offsets, Bias.of(optional))


class _Products(TiledKernel):
    """Works in at least float32, on (batch, key heads, group, length, dim) views."""

    fused = False

    def __init__(self, seeds: Tensor | None) -> None:
        self._seeds = seeds

    def forward_tile(self, q: Tensor, k: Tensor, v: Tensor, tile: Tile, call: Call) -> tuple[Tensor, Tensor]:
        q, k, v = (_grouped(x, call) for x in (q, k, v))
        scores = _masked(_scores(q, k, call), tile)
        lse = scores.logsumexp(-1, keepdim=True)
        weights = scores.softmax(-1)
        # By the mask alone: scores that are all -inf of themselves come from infinite input, and give NaN.
        if tile.bias is not None:
            weights.flatten(1, 2).masked_fill_(blind_rows(tile.bias)[..., None], 0)
        elif tile.visible is not None:
            weights.masked_fill_(~tile.visible.any(-1, keepdim=True), 0)
        out = (weights * self._dropout(weights, tile, call)) @ v
        return out.flatten(1, 2), lse.flatten(1, 2).squeeze(-1)

    def backward_tile(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: Tile, call: Call
    ) -> Gradients:
        dout, q, k, v, out, lse = (_grouped(x, call) for x in (dout, q, k, v, out, lse[..., None]))
        scores = _scores(q, k, call)
        weights = (_masked(scores, tile) - lse.masked_fill(lse == -math.inf, 0)).exp_()
        kept = self._dropout(weights, tile, call)
        dv = ((weights * kept).mT @ dout).sum(2)
        dscores = weights * ((dout @ v.mT) * kept - (dout * out).sum(-1, keepdim=True))
        if tile.dbias is not None:
            tile.dbias.add_(dscores.flatten(1, 2).sum_to_size(tile.dbias.shape))
        dscores *= call.scale
        if call.softcap:
            dscores *= 1 - (scores / call.softcap).square()
        return (dscores @ k).flatten(1, 2), (dscores.mT @ q).sum(2), dv

    def _dropout(self, weights: Tensor, tile: Tile, call: Call) -> Tensor | float:
        """A factor for each weight, hashed from its place: backward repeats it without a host read."""
        if self._seeds is None:
            return 1.0
        bits = torch.arange(weights.numel(), device=weights.device).view(weights.shape)
        bits = _mix(bits * _GOLDEN + _mix(self._seeds[0] + tile.rows.start * (self._seeds[1] | 1)))
        kept = (bits & (2**32 - 1)) >= call.dropout_p * 2**32
        return kept.to(weights.dtype) / (1 - call.dropout_p)


def _without_autocast(device: torch.device) -> torch.autocast | nullcontext[None]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in ((30, _MIX_1), (27, _MIX_2), (31, 1)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return bits


def _grouped(x: Tensor, call: Call) -> Tensor:
    return torch.unflatten(x.to(call.lse_dtype), 1, (call.heads_kv, -1))


def _scores(q: Tensor, k: Tensor, call: Call) -> Tensor:
    scores = (q @ k.mT) * call.scale
    return (scores / call.softcap).tanh() * call.softcap if call.softcap else scores


def _masked(scores: Tensor, tile: Tile) -> Tensor:
    if tile.bias is not None:
        return (scores.flatten(1, 2) + tile.bias).view_as(scores)
    mask = tile.mask()
    return scores if mask is None else scores.masked_fill(~mask, -math.inf)
