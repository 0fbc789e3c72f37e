"""attn as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from attn.api import attention
from attn.integrations.transformers_mask import Mask, describe_mask, refuse

__all__ = ["register"]

_OLDEST = Version("5.4")  # earlier ones describe a mask's queries in another way
# What some models pass beside the mask, and would be silently wrong without.
_UNSUPPORTED = {
    "s_aux": "attention sinks",
    "position_bias": "an additive position bias",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "cache": "a paged cache",
}


def register() -> None:
    """Make `attn_implementation="attn"` available to every model."""
    import transformers

    if Version(transformers.__version__) < _OLDEST:
        raise ImportError(f"attn needs transformers {_OLDEST} or later, got {transformers.__version__}")
    # Both read lengths on the host, so a compiled model runs them between its graphs.
    transformers.AttentionInterface.register("attn", torch.compiler.disable(_attend))
    transformers.AttentionMaskInterface.register("attn", torch.compiler.disable(describe_mask))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, dim), and gives (batch, length, heads, dim) and no weights."""
    for name, feature in _UNSUPPORTED.items():
        if extras.get(name) is not None:
            refuse(f"{feature} ({name})")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    shape = (len(q), q.shape[1], k.shape[1])
    mask = _implied_mask(module, shape, extras) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        refuse(f"a ready-made mask of shape {tuple(mask.shape)}; it takes padding masks of (batch, length)")
    if mask.sizes != shape:
        refuse(f"a mask made for (batch, queries, keys) = {mask.sizes} on attention over {shape}")

    layout = mask.layout(q.device, *map(extras.get, ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")))
    options: dict[str, Any] = {
        "window_size": layout.window,
        "softmax_scale": scaling,
        "dropout_p": dropout,
        "softcap": extras.get("softcap"),
        "deterministic": bool(extras.get("deterministic")),
    }
    k, v = k[:, layout.keys], v[:, layout.keys]
    if layout.packing is None:
        return attention(q, k, v, **options).contiguous(), None
    packed = _pack(q, layout.real_q), _pack(k, layout.real_kv), _pack(v, layout.real_kv)
    out = attention(*packed, qkv_format="thd", packing=layout.packing, **options)
    if layout.real_q is None:
        return out.unflatten(0, shape[:2]).contiguous(), None
    return out.new_zeros(*shape[:2], *out.shape[1:]).index_put_(layout.real_q, out), None


def _implied_mask(module: torch.nn.Module, shape: tuple[int, int, int], extras: dict[str, Any]) -> Mask:
    """For a layer whose model makes no mask, such as a vision tower's."""
    causal = getattr(module, "is_causal", True) if extras.get("is_causal") is None else extras["is_causal"]
    _, queries, keys = shape
    if causal and queries not in (1, keys):
        refuse(f"causal attention of {queries} queries over {keys} keys with no mask to align them")
    left = None if extras.get("sliding_window") is None else extras["sliding_window"] - 1
    return Mask(shape, keys - queries, left, 0 if causal else left)


def _pack(x: Tensor, real: tuple[Tensor, Tensor] | None) -> Tensor:
    return x.flatten(0, 1) if real is None else x[real]
