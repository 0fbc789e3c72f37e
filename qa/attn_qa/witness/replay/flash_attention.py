"""Call FlashAttention's public functions. Arguments go by name: their order drifts."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from .kernel import Kernel, NotServed

if TYPE_CHECKING:
    from torch import Tensor

    from .inputs import Inputs

_OTHER_SPELLING = {"learnable_sink": "s_aux", "page_table": "block_table"}


def bind(kernel: str, library: Any, name: str, arguments: dict[str, Any], inputs: Inputs) -> Kernel:
    if inputs.bias is not None:
        raise NotServed("it takes no mask or bias tensor")
    if inputs.call.top_left:
        raise NotServed("it aligns a causal mask with the last key, and this call with the first")
    function = getattr(library, name)
    parameters = inspect.signature(function).parameters
    keywords = {}
    for keyword, value in arguments.items():
        spelling = keyword if keyword in parameters else _OTHER_SPELLING.get(keyword)
        if value is not None:
            if spelling is None or spelling not in parameters:
                raise NotServed(f"its {name} takes no {keyword}")
            keywords[spelling] = value

    def forward() -> Tensor:
        result = function(inputs.q, inputs.k, inputs.v, **keywords)
        return result if isinstance(result, torch.Tensor) else result[0]

    return Kernel(kernel, forward, takes_deterministic=True)


def entry(inputs: Inputs) -> tuple[str, dict[str, Any]]:
    """The function for this layout, and the lengths that it takes."""
    if inputs.layout == "dense":
        return "flash_attn_func", {}
    if inputs.layout == "packed":
        return packed_entry(inputs, cu_seqlens_k=inputs.offsets_k)
    cache = {"cache_seqlens": inputs.used_k, "page_table": inputs.page_table}
    return "flash_attn_with_kvcache", _query_lengths(inputs) | cache


def packed_entry(inputs: Inputs, **key_lengths: Tensor | None) -> tuple[str, dict[str, Any]]:
    keys = {"max_seqlen_k": max(inputs.keys), "page_table": inputs.page_table}
    return "flash_attn_varlen_func", _query_lengths(inputs) | keys | key_lengths


def _query_lengths(inputs: Inputs) -> dict[str, Any]:
    if inputs.offsets_q is None:
        return {}
    return {"cu_seqlens_q": inputs.offsets_q, "max_seqlen_q": max(inputs.queries)}


def options(inputs: Inputs, open_side: int | None = -1) -> dict[str, Any]:
    """None stands for the library's default, so that a release needs only the arguments that are in use."""
    call = inputs.call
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
