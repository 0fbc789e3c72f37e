"""FlashAttention 2's two main functions, with its arguments in its order, on any backend."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any, TypeAlias

import torch
from torch import SymFloat, SymInt, Tensor
from torch.nn.functional import pad

from attn.api import attention
from attn.errors import TrailingTokens
from attn.spec.lengths import may_read
from attn.spec.operands import check_ranks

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
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _result(*_attend(q, k, v, return_attn_probs, options))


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
    """The same for packed sequences. Tokens after the last sequence get zeros, and zero gradients."""
    if block_table is not None:
        raise NotImplementedError("block_table: attn has no paged key-value cache")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    options.update(qkv_format="thd", cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_k)
    options.update(max_seqlen_q=_bound(max_seqlen_q), max_seqlen_kv=_bound(max_seqlen_k))
    check_ranks(q, k, v, "thd")
    if not may_read(q.device):  # there may be trailing tokens, whose rows no kernel writes
        real_q, real_kv = _real_tokens(q, cu_seqlens_q), _real_tokens(k, cu_seqlens_k)
        q, k, v = q.where(real_q, 0), k.where(real_kv, 0), v.where(real_kv, 0)
        out, lse = _attend(q, k, v, return_attn_probs, options)
        return _result(out.where(real_q, 0), None if lse is None else lse.where(real_q.view(-1), -math.inf))
    try:
        return _result(*_attend(q, k, v, return_attn_probs, options))
    except TrailingTokens:
        queries, keys = int(cu_seqlens_q[-1]), int(cu_seqlens_k[-1])
    out, lse = _attend(q[:queries], k[:keys], v[:keys], return_attn_probs, options)
    trailing = len(q) - queries
    lse = None if lse is None else pad(lse, (0, trailing), value=-math.inf)
    return _result(pad(out, (0, 0, 0, 0, 0, trailing)), lse)


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes: attn has no ALiBi")
    return {
        "dropout_p": _scalar(dropout_p),
        "softmax_scale": _scalar(softmax_scale),
        "causal": _scalar(causal),
        "window_size": _window(window_size),
        "softcap": _scalar(softcap),
        "deterministic": _scalar(deterministic),
    }


def _scalar(value: Any) -> Any:
    """FA2 lets a tensor or a NumPy scalar pass for a number."""
    if value is None or isinstance(value, (int, float, SymInt, SymFloat)):
        return value
    return value.item() if hasattr(value, "item") else value


def _window(window: Any) -> Any:
    """To FA2, any negative side is open."""
    if window is not None and not isinstance(window, (tuple, list)) and hasattr(window, "tolist"):
        window = window.tolist()
    if not isinstance(window, (tuple, list)):
        return window
    sides = [_scalar(side) for side in window]
    return [-1 if isinstance(side, int) and side < 0 else side for side in sides]


def _bound(max_seqlen: Any) -> int | None:
    """A tensor would cost a read of its own, so the longest length is then found from the offsets."""
    if isinstance(max_seqlen, (int, SymInt)):
        return max_seqlen  # type: ignore[return-value]
    return operator.index(max_seqlen) if isinstance(max_seqlen, numbers.Integral) else None


def _real_tokens(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    return (torch.arange(x.shape[0], device=x.device) < cu_seqlens[-1]).view(-1, 1, 1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, needs_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    if needs_lse:
        return attention(q, k, v, return_lse=True, **options)
    return attention(q, k, v, **options), None


def _result(out: Tensor, lse: Tensor | None) -> Result:
    return out if lse is None else (out, lse, None)
