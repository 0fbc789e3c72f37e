"""FlashAttention 4."""

from __future__ import annotations

import functools
import importlib
import re
from typing import TYPE_CHECKING, Any

from ..fuzzing import flash_attention as writing
from ..fuzzing.case import Case
from ..fuzzing.subject import KIND, Source, Subject
from ..reading import flash_attention
from ..replay import flash_attention as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from ..reading.arguments import Arguments
    from ..reading.problem import Problem
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel

_MODULE = "flash_attn.cute.interface"
# The `kernels` package imports a build under a name that holds its hash.
_HUB_MODULES = "*flash_attn4*.interface: *flash_attn_cute*.interface:"
_FIRST_BETA_WITH_OPEN_NEGATIVE_SIDES = 43


def _read(function: str, call: Arguments) -> Problem:
    return flash_attention.read(call, negative_sides_are_bounds=_takes_negative_bounds())


def _judged_by(keywords: dict[str, Any]) -> str | None:
    """Inductor writes these functions from FlexAttention's own, which the reference can run."""
    modules = (getattr(keywords.get(name), "__module__", "") for name in ("mask_mod", "score_mod"))
    return "flex" if any(module.startswith("torch._inductor.") for module in modules) else None


@functools.cache
def _takes_negative_bounds() -> bool:
    from importlib import metadata  # It is slow to import.

    versions = (each.version for each in metadata.distributions(name="flash-attn-4"))
    beta = re.match(r"4\.0\.0b(\d+)", next(versions, ""))
    return beta is not None and int(beta[1]) < _FIRST_BETA_WITH_OPEN_NEGATIVE_SIDES


def _make(library: Any, inputs: Inputs) -> Kernel:
    function, lengths = public.entry(inputs)
    if inputs.layout == "cache":
        function, lengths = public.packed_entry(inputs, seqused_k=inputs.used_k)
    options = public.options(inputs, open_side=None)  # Before b43, it takes a single -1 for a bound.
    return public.bind("fa4", library, function, lengths | options, inputs)


def _write(case: Case) -> Source:
    keywords: dict[str, object] = {
        "learnable_sink": "sinks" if case.sinks else None,
        "return_lse": case.lse or None,
    }
    if case.layout == "dense":
        return writing.source(case, "flash_attn_func", keywords, open_side=None)
    return writing.source(
        case, "flash_attn_varlen_func", writing.packed_lengths(case) | keywords, open_side=None
    )


_FEATURES = f"{writing.FEATURES} unequal sinks lse num_splits"
_SUBJECT = Subject(
    imports=f"from {_MODULE} import flash_attn_func, flash_attn_varlen_func",
    write=_write,
    takes={
        **dict.fromkeys(("dense", "packed", "padded"), f"{_FEATURES} {writing.TRAINING} lse_grad"),
        **dict.fromkeys(("cache", "paged"), f"{_FEATURES} ragged_queries"),
    },
    settings={"pack_gqa": (True, False)},
    compiles=KIND,
    compile_seconds=8,
    slowest_call=140,
)

FAMILY = Family(
    libraries=[
        Library(
            "FA4",
            "fa4",
            forward=(f"{_MODULE}:_flash_attn_fwd",),
            backward=(f"{_MODULE}:_flash_attn_bwd",),
            distributions=("flash-attn-4", "flash-attn-cute"),
            verified="Dense, packed and cached, with sinks. `mask_mod` and `score_mod` where they come from "
            "FlexAttention. Not FP8 or `qv`.",
            tried="4.0.0b43",
        ),
        Library(
            "FA4 from the Hub",
            "fa4",
            forward=entries(_HUB_MODULES, "_flash_attn_fwd"),
            backward=entries(_HUB_MODULES, "_flash_attn_bwd"),
            verified="As FA4.",
            tried="Only a stand-in",
        ),
        Library(
            "vLLM's FA4",
            "fa4",
            forward=("vllm.vllm_flash_attn.cute.interface:_flash_attn_fwd",),
            distributions=("vllm",),
            verified="As FA4.",
            tried="Only a stand-in",
        ),
    ],
    read=_read,
    judged_by=_judged_by,
    generation="fa4",
    load=lambda: importlib.import_module(_MODULE),
    make=_make,
    subjects={"fa4": _SUBJECT},
)
