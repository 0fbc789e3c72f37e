"""FlashAttention 3, whose names and return values changed under one version number."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn.backends import toolchain
from attn.backends.base import (
    BASIC_FEATURES,
    NOT_IN_BUILD,
    Backend,
    Forward,
    Gradients,
    Unusable,
    distribution_version,
    tensor_core_limits,
)
from attn.backends.flash import cache
from attn.backends.flash.binding import (
    PACKED_PARAMETERS,
    Entry,
    declare_lengths,
    launch,
    packed_arguments,
    shaped_like,
    signed_window,
    with_nan_queries_,
)
from attn.spec.call import Call, Offsets

_FORWARD = ("q", "k", "v", "softmax_scale", "softcap", *PACKED_PARAMETERS)
_BACKWARD = (*_FORWARD, "dout", "out", "softmax_lse", "dq", "dk", "dv", "deterministic")
_UNUSED = dict.fromkeys(
    (
        *(
            "k_new",
            "v_new",
            "qv",
            "out",
            "out_",
            "cu_seqlens_k_new",
            "page_table",
            "kv_batch_idx",
            "leftpad_k",
        ),
        *("seqused_q", "seqused_k", "sequed_q", "sequed_k"),  # the backward misspells them
        *("rotary_cos", "rotary_sin", "seqlens_rotary", "q_descale", "k_descale", "v_descale"),
    )
)
_DENSE = dict.fromkeys(PACKED_PARAMETERS)
_KERNEL_DIMS = (64, 96, 128, 192, 256)
_FEW_QUERIES = 1024  # With more, loading key by key can cost more than mending.


class FlashAttention3(Backend):
    name = "fa3"
    features = BASIC_FEATURES | {"softcap", "num_splits", "used_kv", "block_table"}

    def installed_version(self) -> str | None:
        return distribution_version("flash-attn-3") or distribution_version("flashattn-hopper")

    def describe_stack(self, version: str) -> str:
        return f"flash-attn-3 {version} with torch {torch.__version__}"

    def load(self, version: str) -> None:
        if distribution_version("flash-attn-3") is None:
            raise Unusable(f"flashattn-hopper {version} is FA3 from 2024; install flash-attn-3, from 2025 on")
        module = _import_either_layout("flash_attn_interface")
        if module is None:
            raise Unusable(f"flash-attn-3 {version} is installed but has no flash_attn_interface module")
        if hasattr(module, "_flash_attn_varlen_forward"):
            raise Unusable(f"flash-attn-3 {version} has the interface of 2024; install a build from 2025 on")
        self._forward = Entry(module, "_flash_attn_forward", _FORWARD, _UNUSED)
        self._backward = Entry(module, "_flash_attn_backward", _BACKWARD, _UNUSED)
        config = _import_either_layout("flash_attn_config")
        flags = {} if config is None else config.CONFIG["build_flags"]
        self._lacks = {flag.partition("_DISABLE_")[2] for flag, value in flags.items() if value}
        self._surely_has_pages = bool(flags) and "PAGEDKV" not in self._lacks

    def limits(self, call: Call) -> Iterator[str]:
        yield from tensor_core_limits(call)
        if call.gpu is not None and call.gpu.sm > 90:
            yield f"runs on SM80 to SM90, got SM{call.gpu.sm}"
        if call.dim_qk > 256:
            yield f"takes head dimensions up to 256, got {call.dim_qk}"
        if call.dim_v != call.dim_qk:
            on_hopper = call.gpu is not None and call.gpu.sm == 90
            narrow_value = 128 < call.dim_qk <= 192 and 96 < call.dim_v <= 128
            wide_value = call.dim_qk == 64 and call.dim_v in (256, 512) and not call.needs_grad
            if not (on_hopper and (narrow_value or wide_value)):
                yield (
                    f"has no kernel for key and value dimensions {call.dim_qk} and {call.dim_v}; on SM90 it "
                    "takes (192, 128), and (64, 256) or (64, 512) without backward"
                )
        if call.deterministic and call.needs_grad and call.dim_qk > 192:
            yield "has no deterministic backward above head dimension 192"
        if call.num_splits is not None and call.num_splits > 256:
            yield f"takes num_splits up to 256, got {call.num_splits}"
        if call.page_size and call.num_splits == 1:
            yield "picks its tiles by the whole batch when it reads pages in place, even with num_splits=1"

    def installed_limits(self, call: Call) -> Iterator[str]:
        # A head dimension runs on the next larger kernel that was built.
        dims = [dim for dim in _KERNEL_DIMS if dim >= call.dim_qk and f"HDIM{dim}" not in self._lacks]
        if not dims or (call.deterministic and call.needs_grad and dims[0] == 256):
            yield f"{NOT_IN_BUILD}: head dimension {call.dim_qk}"
        unequal = call.dim_v != call.dim_qk
        family = 64 if call.dim_qk == 64 else 192
        for flag, feature, needed in (
            ("BACKWARD", "backward", call.needs_grad),
            ("FP16", "float16", call.dtype == torch.float16),
            ("LOCAL", "windows", call.windowed),
            ("SOFTCAP", "softcap", call.softcap),
            ("VARLEN", "packed input", call.extent.packed or "used_kv" in call.optional),
            ("PAGEDKV", "pages read in place", call.page_size),
            ("SPLIT", "num_splits above 1", (call.num_splits or 1) > 1),
            ("SM8x", "kernels for SM8x", call.gpu is not None and call.gpu.sm < 90),
            (f"HDIMDIFF{family}", "unequal key and value dimensions", unequal),
            (f"HDIM{family}", f"the kernel for head dimension {family}", unequal),
        ):
            if needed and flag in self._lacks:
                yield f"{NOT_IN_BUILD}: {feature}"
        if unequal and call.needs_grad and "is_causal" not in self._backward.parameters:
            yield "this release is too old for a backward with unequal key and value dimensions"
        if call.num_splits is not None and "num_splits" not in self._forward.parameters:
            yield "this release takes no num_splits"
        if "used_kv" in call.optional and not (self._reads_as_pages(call) or cache.can_mend(call)):
            yield cache.CANNOT_MEND

    def _reads_as_pages(self, call: Call) -> bool:
        """A dense cache that it does not read so needs mending."""
        suits = call.extent.max_q <= _FEW_QUERIES and call.num_splits != 1
        return bool(call.page_size) or (suits and self._surely_has_pages)

    def checks_cache(self, call: Call) -> bool:
        return self._reads_as_pages(call) and toolchain.has_guards(call.device)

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
        arguments = dict(_arguments(self._forward, call, offsets), q=q, k=k, v=v)
        if used_kv is not None:
            arguments.update(seqused_k=used_kv, num_splits=0)  # it splits long rows itself
            if self._reads_as_pages(call):
                arguments.update(_page_arguments(k, call, used_kv, block_table))
        if call.num_splits is not None:
            arguments["num_splits"] = call.num_splits
        if call.num_splits == 1:  # it drops a side of the mask that hides nothing, and then takes other tiles
            declare_lengths(arguments, *(0 if side is None else side + 2 for side in (call.right, call.left)))
        out, lse, *_ = self._forward.items(launch(self, self._forward, arguments), call)
        out = with_nan_queries_(out, arguments)
        if used_kv is not None and not self._reads_as_pages(call):
            out = cache.mend(out, q, k, v, call, used_kv)
        return *shaped_like(q, out, lse, call), None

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
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        arguments = _arguments(self._backward, call, offsets)
        arguments.update(out=saved[0], softmax_lse=saved[1], deterministic=call.deterministic)
        self._backward.run(dout=dout, q=q, k=k, v=v, dq=dq, dk=dk, dv=dv, **arguments)
        return dq, dk, dv


def _arguments(entry: Entry, call: Call, offsets: Offsets | None) -> dict[str, Any]:
    arguments = entry.mask(call.causal, *signed_window(call))
    arguments.update(packed_arguments(offsets) or _DENSE, softmax_scale=call.scale, softcap=call.softcap)
    if call.sm_margin and "sm_margin" in entry.parameters:
        arguments["sm_margin"] = call.sm_margin
    return arguments


def _page_arguments(k: Tensor, call: Call, used_kv: Tensor, table: Tensor | None) -> dict[str, Any]:
    """FA3 would load whole tiles, and pass on any NaN in the slots after a row's last key.

    Pages with left padding it loads key by key. So it is given a padding of 0, and a dense row as one page.
    """
    batch, used_kv = len(used_kv), used_kv.contiguous()
    if guards := toolchain.guards_for(used_kv):
        filled = used_kv.new_empty(2, batch)
        guards.check_rows(used_kv, call.extent.max_kv, table, k.shape[0], k.shape[1], filled)
        rows, zeros = filled
    else:
        rows, zeros = torch.arange(batch, dtype=torch.int32, device=k.device), used_kv.new_zeros(batch)
    return {
        "page_table": rows[:, None] if table is None else table,
        "leftpad_k": zeros,
        "cu_seqlens_k": None,
        "max_seqlen_k": None,
    }


def _import_either_layout(name: str) -> ModuleType | None:
    """FA3's modules lie inside its package, or at the top level."""
    for candidate in (f"flash_attn_3.{name}", name):
        try:
            return importlib.import_module(candidate)
        except ModuleNotFoundError as error:
            if error.name not in (candidate, candidate.partition(".")[0]):
                raise
    return None
