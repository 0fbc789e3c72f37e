"""FlashAttention 2's two main functions, with its arguments in its order, on any backend."""

from __future__ import annotations

from typing import Any, TypeAlias

from torch import SymInt, Tensor

from attn.api import attention

Result: TypeAlias = Tensor | tuple[Tensor, Tensor, None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """With `return_attn_probs`, returns (out, lse, None): the probabilities are never materialised."""
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _run(q, k, v, *shared, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """The same for packed sequences."""
    if block_table is not None:
        raise NotImplementedError("block_table: attn has no paged key-value cache")
    return _run(
        *(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic),
        return_attn_probs,
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_k,
        max_seqlen_q=_bound(max_seqlen_q),
        max_seqlen_kv=_bound(max_seqlen_k),
    )


def _bound(max_seqlen: int | Tensor) -> int | None:
    """FA2 lets a tensor or NumPy scalar pass as an int. We find the longest length ourselves."""
    return max_seqlen if isinstance(max_seqlen, (int, SymInt)) else None


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    **sequences: Any,
) -> Result:
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes: attn has no ALiBi")
    out, lse = attention(
        q,
        k,
        v,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=True,
        **sequences,
    )
    return (out, lse, None) if return_attn_probs else out
