"""FlashAttention 2, from the flash-attn distribution."""

from __future__ import annotations

import contextlib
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
_PAGED = (
    *("q", "k_cache", "v_cache", "cache_seqlens", "block_table"),
    *("softmax_scale", "softcap", "alibi_slopes", "return_softmax_lse"),
)
_PAGE_MULTIPLE = 256
_UNUSED = {"alibi_slopes": None, "return_softmax": False, "block_table": None}


class FlashAttention2(Backend):
    name = "fa2"
    features = BASIC_FEATURES | {"dropout_p", "softcap", "used_kv", "block_table", "alibi_slopes"}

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
        self._paged = None
        with contextlib.suppress(Unusable):
            self._paged = Entry(module, "flash_attn_with_kvcache", _PAGED)
        extension = importlib.import_module("flash_attn_2_cuda").__file__
        self._build = Build.of_extension(extension) if extension else Build()

    def limits(self, call: Call) -> Iterator[str]:
        yield from fa2_kernel.limits(call)
        if call.softcap and call.dropout_p:
            yield "cannot combine softcap with dropout"
        if call.page_size % _PAGE_MULTIPLE:
            yield f"reads pages in place only in multiples of {_PAGE_MULTIPLE} keys, got {call.page_size}"
        if call.page_size and call.extent.packed:
            yield "over pages, misplaces the LSE of packed queries that see no key"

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
            ("local", "windows", _as_run(call).windowed),
            ("alibi", "ALiBi", "alibi_slopes" in call.optional),
            ("split", "pages read in place", call.page_size),
        ):
            if needed and marker in self._build.lacks:
                yield f"{NOT_IN_BUILD}: {feature}"
        if call.softcap and call.needs_grad and self._release < Version("2.6.2"):
            yield "before 2.6.2 its backward takes softcap and ignores it"
        if "used_kv" in call.optional and "seqused_k" not in self._forward[True].parameters:
            yield "this release cannot read a cache in place"
        if call.page_size and self._paged is None:
            yield "this release cannot read pages in place"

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
        block_table: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Forward:
        if alibi_slopes is not None:
            call = _as_run(call)
        if block_table is not None:
            assert self._paged is not None
            arguments = self._paged.mask(call.causal, *signed_window(call))
            values = (q, k, v, used_kv, block_table, call.scale, call.softcap, alibi_slopes, True)
            out, lse = launch(self, self._paged, arguments | dict(zip(_PAGED, values, strict=True)))
            return out, fa2_kernel.lse_from_kernel(lse, call), None
        entry = self._forward[offsets is not None or used_kv is not None]
        arguments = dict(_arguments(entry, call, offsets), q=q, k=k, v=v, alibi_slopes=alibi_slopes)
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
        alibi_slopes: Tensor | None = None,
    ) -> Gradients:
        if alibi_slopes is not None:
            call = _as_run(call)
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
            alibi_slopes=alibi_slopes,
            **_arguments(entry, call, offsets),
        )
        return dq, dk, dv


def _as_run(call: Call) -> Call:
    """Its causal ALiBi counts from the first key, which shifts the LSE. So that mask goes as a window."""
    if "alibi_slopes" in call.optional and call.causal:
        return call._replace(left=call.extent.max_kv - 1)
    return call


def _arguments(entry: Entry, call: Call, offsets: Offsets | None) -> dict[str, Any]:
    arguments = entry.mask(call.causal, *signed_window(call))
    arguments.update(dropout_p=call.dropout_p, softmax_scale=call.scale, softcap=call.softcap)
    if offsets is not None:
        arguments.update(packed_arguments(offsets))
        arguments["max_seqlen_q"], arguments["max_seqlen_k"] = fa2_kernel.packed_bounds(call)
    return arguments
