"""FlashAttention 4, which compiles its kernels on first use with the CUTLASS DSL."""

from __future__ import annotations

import base64
import hashlib
import importlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from attn.backends.base import (
    BASIC_FEATURES,
    NO_LSE,
    Backend,
    Forward,
    Gradients,
    Status,
    Unusable,
    describe_error,
    distribution_version,
    tensor_core_limits,
)
from attn.backends.flash import cache, fa4_cache, fa4_pages, fa4_rules
from attn.backends.flash.binding import (
    PACKED_PARAMETERS,
    Entry,
    declare_lengths,
    packed_arguments,
    shaped_like,
    with_nan_queries_,
)
from attn.errors import BackendError
from attn.spec.call import Call, Offsets

_INTERFACE = "flash_attn/cute/interface.py"
_SHARED = ("q", "k", "v", "softmax_scale", "softcap", *PACKED_PARAMETERS)
# How FA4 refuses one configuration, as against a stack that can compile nothing.
_REFUSALS = (AssertionError, ValueError, NotImplementedError)
_BLACKWELL_QUERY_TILES = 256  # the rows of two


class FlashAttention4(Backend):
    name = "fa4"
    features = BASIC_FEATURES | {"softcap", "num_splits", "used_kv", "block_table"}
    _has_run = False

    def installed_version(self) -> str | None:
        # Not by import: flash-attn 2 ships a flash_attn.cute of its own.
        return distribution_version("flash-attn-4")

    def describe_stack(self, version: str) -> str:
        return ", ".join(f"{name} {distribution_version(name) or '(absent)'}" for name in fa4_rules.STACK)

    def load(self, version: str) -> None:
        if problem := fa4_rules.problem({name: distribution_version(name) for name in fa4_rules.STACK}):
            raise Unusable(problem)
        if (fa2 := distribution_version("flash-attn")) and _is_overwritten():
            raise Unusable(
                f"flash-attn {fa2} has overwritten the files of flash-attn-4 {version}; "
                "keep each in an environment of its own"
            )
        self._release = Version(version)
        fa4_cache.configure()
        module = importlib.import_module("flash_attn.cute.interface")
        self._forward = Entry(module, "_flash_attn_fwd", (*_SHARED, "return_lse"))
        self._backward = Entry(module, "_flash_attn_bwd", (*_SHARED, "out", "dout", "lse", "deterministic"))

    def limits(self, call: Call) -> Iterator[str]:
        yield from tensor_core_limits(call)
        if call.gpu is None:
            return
        major, dims = call.gpu.capability[0], (call.dim_qk, call.dim_v)
        if major > 12:
            yield f"runs on SM80 to SM12x, got SM{call.gpu.sm}"
        if major == 9 and max(dims) > 256:
            yield f"takes head dimensions up to 256 on SM90, got {dims}"
        if major == 9 and call.dim_v > call.dim_qk:  # Its tiles and its output's buffer go by the key's.
            yield f"takes no wider values than keys on SM90, got {dims}"
        if major in (10, 11) and max(dims) > 128 and dims not in ((192, 128), (256, 256)):
            yield f"takes head dimensions up to 128, (192, 128) or (256, 256) on SM{call.gpu.sm}, got {dims}"
        if major in (8, 12) and max(dims) > 128:
            yield f"takes head dimensions up to 128 on SM{call.gpu.sm}, got {dims}"
        if call.num_splits is not None and call.num_splits > (256 if major in (10, 11) else 1):
            yield f"cannot split {call.num_splits} ways on SM{call.gpu.sm}"
        elif (call.num_splits or 1) > 1 and call.dim_qk != call.dim_v:
            yield "overrides num_splits when key and value dimensions differ"
        if call.page_size and (call.dim_qk % 16 or call.dim_v % 16):
            yield f"reads pages in place only for head dimensions that are multiples of 16, got {dims}"
        if call.needs_grad:
            yield from _backward_limits(call, major)

    def installed_limits(self, call: Call) -> Iterator[str]:
        if call.num_splits is not None and "num_splits" not in self._forward.parameters:
            yield "this release takes no num_splits"
        if call.page_size:
            if self._release < Version("4.0.0b43"):
                yield "reads pages in place from 4.0.0b43 on"
        elif "used_kv" in call.optional and self._loads_unused_values(call) and not cache.can_mend(call):
            yield cache.CANNOT_MEND
        if _is_blackwell(call):
            for beta, fault in _blackwell_faults(call):
                if self._release < Version(f"4.0.0b{beta}"):
                    yield f"before 4.0.0b{beta}, on Blackwell it {fault}"

    def takes_dlse(self, call: Call) -> bool:
        # Blackwell's kernel for head dimension 256 asserts on it before b39.
        return "dlse" in self._backward.parameters and (
            call.dim_v < 256 or self._release >= Version("4.0.0b39")
        )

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
    ) -> Forward:
        arguments = _arguments(self._forward, call, offsets)
        if used_kv is not None:
            arguments.update(seqused_k=used_kv, max_seqlen_k=call.extent.max_kv)
            if _is_blackwell(call) and call.dim_qk == call.dim_v <= 128:
                arguments["num_splits"] = 0  # it splits long rows itself
        if call.num_splits is not None:
            arguments["num_splits"] = call.num_splits
        arguments.update(q=q, k=k, v=v, return_lse=call.needs_lse)
        if block_table is not None:
            arguments.update(fa4_pages.arguments(k, v, block_table, _is_blackwell(call)))
        if call.num_splits == 1 and _is_blackwell(call):
            # Few queries get other kernels, and so does dense input: always show it long packed sequences.
            declare_lengths(arguments, max(call.extent.max_q, _BLACKWELL_QUERY_TILES) + 1)
        out, lse, *_ = self._forward.items(self._run(self._forward, arguments), call)
        out = with_nan_queries_(out, arguments)
        if used_kv is not None and block_table is None and self._loads_unused_values(call):
            out = cache.mend(out, q, k, v, call, used_kv)
        return *shaped_like(q, out, lse if call.needs_lse else NO_LSE, call), None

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
        arguments = _arguments(self._backward, call, offsets) | optional
        arguments.update(
            q=q, k=k, v=v, dout=dout, out=saved[0], lse=saved[1], deterministic=call.deterministic
        )
        dq, dk, dv = self._run(self._backward, arguments)
        return dq, dk, dv

    def _loads_unused_values(self, call: Call) -> bool:
        bounds_loads = call.gpu is not None and 9 <= call.gpu.capability[0] <= 11
        return not (bounds_loads and self._release >= Version("4.0.0b39"))

    def _run(self, entry: Entry, arguments: dict[str, Any]) -> Any:
        try:
            result = entry.run(**arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            version = self.status.version or ""
            reason = (
                f"{self.describe_stack(version)} imports but cannot compile or run: {describe_error(error)}"
            )
            if not self._has_run and not isinstance(error, _REFUSALS):
                self.status = Status(False, version, reason, error)
            raise BackendError(f"fa4: {reason}") from error
        self._has_run = True
        return result


def _backward_limits(call: Call, major: int) -> Iterator[str]:
    if major == 8:
        yield "has no backward on SM8x"
    if major == 9 and call.heads_q != call.heads_kv and call.dim_qk != call.dim_v:
        yield "has no backward on SM90 for grouped heads with unequal key and value dimensions"
    # It rounds both up to 32. Where the key's is then 64 or 128, dV is stored in whole blocks of 64.
    lacks_a_block = -(-call.dim_qk // 32) in (2, 4) and -(-call.dim_v // 32) % 2
    if major == 9 and call.dim_v < call.dim_qk and (call.dim_qk > 192 or lacks_a_block):
        yield f"has no backward on SM90 for key and value dimensions {call.dim_qk} and {call.dim_v}"
    if major == 12 and call.deterministic:
        yield "has no deterministic backward on SM12x"
    if major == 12 and call.softcap:
        yield "has no backward with softcap on SM12x"


def _is_blackwell(call: Call) -> bool:
    return call.gpu is not None and call.gpu.capability[0] in (10, 11)


def _blackwell_faults(call: Call) -> Iterator[tuple[int, str]]:
    """What older betas get wrong or assert on, each with the first beta whose source has mended it."""
    dims = (call.dim_qk, call.dim_v)
    if dims == (256, 256):
        yield 20, "misreads strided input at head dimension 256"
        for beta, feature, needed in (
            (39 if call.needs_grad else 34, "windows", call.windowed),
            (34, "deterministic backward", call.deterministic and call.needs_grad),
            (34, "num_splits above 1", (call.num_splits or 1) > 1),
            (33, "cache read in place", "used_kv" in call.optional),
            (43, "softcap", call.softcap),
        ):
            if needed:
                yield beta, f"has no {feature} at head dimension 256"
    if call.needs_grad and call.dim_qk != call.dim_v and dims != (192, 128):
        yield 43, f"stages dV by the key's dimension, which can be wrong for {dims}"
    if call.needs_grad and (call.dim_qk % 32 or call.dim_v % 32):
        yield 33, f"does not bound its gradients' stores for head dimensions {dims}"


def _arguments(entry: Entry, call: Call, offsets: Offsets | None) -> dict[str, Any]:
    # An open side must be None: before b43, a single -1 is taken as a bound or drops the mask.
    arguments = entry.mask(True, None, None) if call.causal else entry.mask(False, call.left, call.right)
    arguments.update(packed_arguments(offsets), softmax_scale=call.scale, softcap=call.softcap)
    return arguments


def _is_overwritten() -> bool:
    for file in importlib.metadata.files("flash-attn-4") or ():
        if str(file) == _INTERFACE and file.hash is not None:
            digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
            return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != file.hash.value
    return False
