"""FlashAttention 2, 3 and 4 through their public functions. Arguments go by name: their order drifts."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .inputs import Inputs
from .kernel import Kernel, NotServed

_MODULES = {"fa2": "flash_attn", "fa3": "flash_attn_interface", "fa4": "flash_attn.cute.interface"}
_OTHER_SPELLING = {"learnable_sink": "s_aux", "page_table": "block_table"}


def load(generation: str, hub: Sequence[str] | None) -> Any:
    if hub:
        return importlib.import_module("kernels").get_kernel(hub[0], revision=hub[1])
    module = _MODULES[generation]
    if generation == "fa3" and importlib.util.find_spec(module) is None:
        module = f"flash_attn_3.{module}"
    return importlib.import_module(module)


def bind(generation: str, library: Any, inputs: Inputs) -> Kernel:
    if inputs.bias is not None:
        raise NotServed("it takes no mask or bias tensor")
    if inputs.call.top_left:
        raise NotServed("it aligns a causal mask with the last key, and this call with the first")
    name, lengths = _entry(generation, inputs)
    function = getattr(library, name)
    parameters = inspect.signature(function).parameters
    keywords = {}
    for keyword, value in (lengths | _options(generation, inputs)).items():
        spelling = keyword if keyword in parameters else _OTHER_SPELLING.get(keyword)
        if value is not None:
            if spelling is None or spelling not in parameters:
                raise NotServed(f"its {name} takes no {keyword}")
            keywords[spelling] = value

    def forward() -> Tensor:
        result = function(inputs.q, inputs.k, inputs.v, **keywords)
        return result if isinstance(result, Tensor) else result[0]

    return Kernel(generation, forward)


def _entry(generation: str, inputs: Inputs) -> tuple[str, dict[str, Any]]:
    if inputs.layout == "dense":
        return "flash_attn_func", {}
    ragged = inputs.offsets_q is not None
    of_q = {"cu_seqlens_q": inputs.offsets_q, "max_seqlen_q": max(inputs.queries)} if ragged else {}
    of_k: dict[str, Any] = {"max_seqlen_k": max(inputs.keys), "page_table": inputs.page_table}
    if inputs.layout == "packed":
        return "flash_attn_varlen_func", {**of_q, **of_k, "cu_seqlens_k": inputs.offsets_k}
    if generation == "fa4":
        return "flash_attn_varlen_func", {**of_q, **of_k, "seqused_k": inputs.used_k}
    if generation == "fa2" and ragged and inputs.page_table is not None:
        return "flash_attn_varlen_func", {**of_q, **of_k, "cu_seqlens_k": inputs.offsets(inputs.keys)}
    return "flash_attn_with_kvcache", {
        **of_q,
        "cache_seqlens": inputs.used_k,
        "page_table": inputs.page_table,
    }


def _options(generation: str, inputs: Inputs) -> dict[str, Any]:
    """None stands for the library's default, so that a release needs only the arguments that are in use."""
    call = inputs.call
    open_side = None if generation == "fa4" else -1  # Before b43, FA4 takes a single -1 for a bound.
    window = tuple(open_side if side is None else side for side in (call.left, call.right))
    return {
        "softmax_scale": call.scale,
        "causal": call.right == 0 or None,
        "window_size": window if call.left is not None or call.right else None,
        "attention_chunk": call.chunk or None,
        "softcap": call.softcap or None,
        "dropout_p": call.dropout or None,
        "deterministic": (call.deterministic and inputs.training) or None,
        "alibi_slopes": inputs.slopes,
        "learnable_sink": inputs.sinks,
    }
