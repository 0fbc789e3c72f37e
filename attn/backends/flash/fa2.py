"""FlashAttention 2, from the flash-attn distribution."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from attn.backends.base import (
    BASIC_FEATURES,
    NOT_IN_BUILD,
    Backend,
    Forward,
    Gradients,
    Unusable,
    distribution_version,
)
from attn.backends.flash import cache, fa2_kernel
from attn.backends.flash.binding import (
    PACKED_PARAMETERS,
    Entry,
    launch,
    packed_arguments,
    shaped_like,
    signed_window,
)
from attn.backends.flash.fa2_build import Build
from attn.spec.call import Call, Offsets

OLDEST, NEWEST = Version("2.6.0"), Version("2.8.3")
_FORWARD = ("q", "k", "v", "dropout_p", "softmax_scale", "softcap")
_BACKWARD = (*_FORWARD, "dout", "out", "softmax_lse", "dq", "dk", "dv", "deterministic", "rng_state")
_UNUSED = {"alibi_slopes": None, "return_softmax": False, "block_table": None}


class FlashAttention2(Backend):
    name = "fa2"
    features = BASIC_FEATURES | {"dropout_p", "softcap", "used_kv"}

    def installed_version(self) -> str | None:
        return distribution_version("flash-attn")

    def describe_stack(self, version: str) -> str:
        return f"flash-attn {version} with torch {torch.__version__}"

    def load(self, version: str) -> None:
        self._release = Version(Version(version).base_version)
        if not OLDEST <= self._release <= NEWEST:
            raise Unusable(f"flash-attn {version} is outside the supported range, {OLDEST} to {NEWEST}")
        module = importlib.import_module("flash_attn.flash_attn_interface")
        self._forward = {
            False: Entry(module, "_flash_attn_forward", _FORWARD, _UNUSED),
            True: Entry(module, "_flash_attn_varlen_forward", _FORWARD + PACKED_PARAMETERS, _UNUSED),
        }
        self._backward = {
            False: Entry(module, "_flash_attn_backward", _BACKWARD, _UNUSED),
            True: Entry(module, "_flash_attn_varlen_backward", _BACKWARD + PACKED_PARAMETERS, _UNUSED),
        }
        extension = importlib.import_module("flash_attn_2_cuda").__file__
        self._build = Build.of_extension(extension) if extension else Build()

    def limits(self, call: Call) -> Iterator[str]:
        yield from fa2_kernel.limits(call)
        if call.softcap and call.dropout_p:
            yield "cannot combine softcap with dropout"

    def installed_limits(self, call: Call) -> Iterator[str]:
        step = 32 if call.dim_qk <= 128 else 64
        kernel_dim = -(-call.dim_qk // step) * step
        absent = self._build.kernels and (call.dtype, kernel_dim) not in self._build.kernels
        if absent or ("headdim" in self._build.lacks and kernel_dim != call.dim_qk):
            yield f"{NOT_IN_BUILD}: head dimension {call.dim_qk} in {call.dtype}"
        for marker, feature, needed in (
            ("backward", "backward", call.needs_grad),
            ("dropout", "dropout", call.dropout_p),
            ("softcap", "softcap", call.softcap),
            ("local", "windows", call.windowed),
        ):
            if needed and marker in self._build.lacks:
                yield f"{NOT_IN_BUILD}: {feature}"
        if call.softcap and call.needs_grad and self._release < Version("2.6.2"):
            yield "before 2.6.2 its backward takes softcap and ignores it"
        if "used_kv" in call.optional and "seqused_k" not in self._forward[True].parameters:
            yield "this release cannot read a cache in place"

    def prefers_live_offsets(self, call: Call) -> bool:
        return True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        offsets: Offsets | None,
        used_kv: Tensor | None = None,
    ) -> Forward:
        entry = self._forward[offsets is not None or used_kv is not None]
        arguments = dict(_arguments(entry, call, offsets), q=q, k=k, v=v)
        if used_kv is not None:
            arguments.update(cache.PackedCache.of(q, k, v, call)._asdict(), seqused_k=used_kv)
        result = entry.items(launch(self, entry, arguments), call)
        lse = result[5] if len(result) == 8 else result[1]  # before 2.7 it also returned its padded inputs
        out, lse = shaped_like(q, result[0], lse, call)
        return out, fa2_kernel.lse_from_kernel(lse, call), result[-1] if call.dropout_p else None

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
        out, lse, rng_state = saved
        entry = self._backward[offsets is not None]
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        entry.run(
            dout=dout,
            q=q,
            k=k,
            v=v,
            out=out,
            softmax_lse=fa2_kernel.lse_for_kernel(lse, call),
            dq=dq,
            dk=dk,
            dv=dv,
            deterministic=call.deterministic,
            rng_state=rng_state,
            **_arguments(entry, call, offsets),
        )
        return dq, dk, dv


def _arguments(entry: Entry, call: Call, offsets: Offsets | None) -> dict[str, Any]:
    arguments = entry.mask(call.causal, *signed_window(call))
    arguments.update(dropout_p=call.dropout_p, softmax_scale=call.scale, softcap=call.softcap)
    if offsets is not None:
        arguments.update(packed_arguments(offsets))
        arguments["max_seqlen_q"], arguments["max_seqlen_k"] = fa2_kernel.packed_bounds(call)
    return arguments
