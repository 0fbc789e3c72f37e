"""The attention function of continuous batching, where one row holds the new tokens of every request."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attn.api import attention
from attn.execution.step import shared
from attn.integrations.transformers.keywords import PAGED, kernel_options
from attn.integrations.transformers.reuse import Reused
from attn.integrations.transformers.settings import NAME, PAGED_NAME, SETTINGS, refuse
from attn.spec.lengths import Packing, may_read, with_trailing_tokens


def attend_paged(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if keywords.get("cache") is None:
        refuse(f'"{PAGED_NAME}" outside continuous batching', f'Use attn_implementation="{NAME}"')
    if SETTINGS.cp is not None:
        refuse("continuous batching under context parallelism", "Register without cp")
    if attention_mask is not None or getattr(getattr(module, "config", None), "attention_chunk_size", None):
        refuse("chunked attention, or a model's own mask, in continuous batching", "Use generate")
    options = kernel_options(keywords, PAGED, dropout, scaling)
    window = keywords.get("sliding_window") or getattr(module, "sliding_window", None)
    options |= {"qkv_format": "thd", "window_size": (window - 1 if window else None, 0)}
    cu_q, cu_kv, max_kv = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"], keywords["max_seqlen_k"]
    if isinstance(cu_kv, dict):
        kind = "sliding_attention" if window else "full_attention"
        cu_kv, max_kv = cu_kv[kind], max_kv[kind]
    q = query[0].transpose(0, 1)
    k, v = keywords["cache"].update(
        key, value, module.layer_idx, read_index=keywords["read_index"], write_index=keywords["write_index"]
    )
    if not may_read(q.device):
        bounds = {"max_seqlen_q": keywords["max_seqlen_q"], "max_seqlen_kv": max_kv}
        packing = with_trailing_tokens(
            Packing(cu_seqlens_q=cu_q, cu_seqlens_kv=cu_kv, **bounds, device=q.device)
        )
        return attention(q, k, v, packing=packing, **options)[None], None
    # Batches are padded to a few sizes when they may be captured or compiled.
    read = shared(cu_q, cu_kv).read
    if (kept := read.get("packing")) is None or not kept.serves(module, (cu_q, cu_kv)):
        kept = read["packing"] = Reused(module, (cu_q, cu_kv), _read(cu_q, cu_kv))
    packing, queries, keys = kept.result
    out = attention(q[:queries], k[:keys], v[:keys], packing=packing, **options)
    if queries < len(q):
        out = torch.nn.functional.pad(out, (0, 0, 0, 0, 0, len(q) - queries))
    return out[None], None


def _read(cu_q: Tensor, cu_kv: Tensor) -> tuple[Packing, int, int]:
    of_q, of_kv = torch.stack([cu_q, cu_kv]).tolist()
    return Packing(cu_seqlens_q=of_q, cu_seqlens_kv=of_kv, device=cu_q.device), of_q[-1], of_kv[-1]
