from collections.abc import Sequence

import torch
from flash_attn.cute import flash_attn_varlen_func

from packed_attention.offsets import offsets


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """Tensors are (tokens, heads, dim). No token sees another document, or a later token."""
    starts = torch.tensor(offsets(lengths), dtype=torch.int32, device=q.device)
    out, _ = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=starts,
        cu_seqlens_k=starts,
        max_seqlen_q=max(lengths),
        max_seqlen_k=max(lengths),
        causal=True,
    )
    return out
