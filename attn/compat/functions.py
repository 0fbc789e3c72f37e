"""FlashAttention 2's functions for dense and packed input. `fa3` takes FA3's further keywords."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn.compat.arguments import attend, bound, one_table, options_of, scalar
from attn.errors import TrailingTokens
from attn.spec.lengths import Packing, RawLengths, may_read, with_trailing_tokens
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
    **fa3: Any,
) -> Result:
    """With `return_attn_probs`, returns (out, lse, None): the probabilities are never materialised."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, **fa3)
    options.update(dropout_p=scalar(dropout_p), deterministic=scalar(deterministic))
    check_ranks(q, k, v, "bshd")
    return _result(*attend(q, k, v, return_attn_probs, options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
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
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    **fa3: Any,
) -> Result:
    """The same for packed sequences. Tokens outside every sequence get zeros, and zero gradients."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, **fa3)
    options.update(dropout_p=scalar(dropout_p), deterministic=scalar(deterministic), qkv_format="thd")
    table = one_table(block_table, page_table)
    check_ranks(q, k, v, "thd", table is not None)
    lengths: dict[str, Any] = {"max_seqlen_q": bound(max_seqlen_q), "max_seqlen_kv": bound(max_seqlen_k)}
    if table is not None and seqused_k is not None:
        lengths["seqlens_kv"] = seqused_k
    elif cu_seqlens_k is None:
        raise ValueError("cu_seqlens_k may be None only with a block_table and seqused_k")
    elif table is None and (seqused_q is not None or seqused_k is not None):
        lengths.update(_used("kv", cu_seqlens_k, seqused_k))
    else:
        lengths["cu_seqlens_kv"] = cu_seqlens_k
    if seqused_q is not None or "starts_kv" in lengths:
        options["packing"] = Packing(**lengths, **_used("q", cu_seqlens_q, seqused_q), device=q.device)
    else:
        options.update(lengths, cu_seqlens_q=cu_seqlens_q)
    options["block_table"] = table
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if table is None or not trains or torch.compiler.is_compiling():
        return _result(*attend_packed(q, k, v, return_attn_probs, options))
    return _result(*_ForwardOnly.apply(q, k, v, return_attn_probs, options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **fa3: Any,
) -> Result:
    """`qkv` is (batch, length, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "batch", "length")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *rest, return_attn_probs, **fa3)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **fa3: Any,
) -> Result:
    """`kv` is (batch, length, 2, heads, dim)."""
    k, v = _unstack("kv", kv, "batch", "length")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *rest, return_attn_probs, **fa3)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **fa3: Any,
) -> Result:
    """`qkv` is (tokens, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "tokens")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest, return_attn_probs, **fa3
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    **fa3: Any,
) -> Result:
    """`kv` is (tokens, 2, heads, dim)."""
    k, v = _unstack("kv", kv, "tokens")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest, return_attn_probs, **fa3
    )


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, needs_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`attend`, for tensors that may have tokens after their last sequence."""
    if "packing" in options:
        return attend(q, k, v, needs_lse, options)
    cu_q, cu_kv = options["cu_seqlens_q"], options["cu_seqlens_kv"] if k.dim() == 3 else None
    if not may_read(q.device):  # no kernel writes their rows
        real_q = _real_tokens(q, cu_q)
        if cu_kv is not None:
            real_kv = _real_tokens(k, cu_kv)
            q, k, v = q.where(real_q, 0), k.where(real_kv, 0), v.where(real_kv, 0)
        lengths = {name: options[name] for name in RawLengths._fields if name in options}
        options = {name: value for name, value in options.items() if name not in lengths}
        options["packing"] = with_trailing_tokens(Packing(**lengths, device=q.device))
        out, lse = attend(q, k, v, needs_lse, options)
        return out.where(real_q, 0), None if lse is None else lse.where(real_q.view(-1), -math.inf)
    try:
        return attend(q, k, v, needs_lse, options)
    except TrailingTokens:
        queries, keys = int(cu_q[-1]), None if cu_kv is None else int(cu_kv[-1])
    out, lse = attend(q[:queries], k[:keys], v[:keys], needs_lse, options)
    trailing = len(q) - queries
    return pad(out, (0, 0, 0, 0, 0, trailing)), None if lse is None else pad(
        lse, (0, trailing), value=-math.inf
    )


class _ForwardOnly(torch.autograd.Function):
    """As FA2 does over pages, it takes inputs that require a gradient, and fails only in backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return attend_packed(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("block_table has no backward")


def _used(side: str, cu_seqlens: Tensor, seqused: Tensor | None) -> dict[str, Any]:
    cu = torch.as_tensor(cu_seqlens)
    return {f"starts_{side}": cu[:-1], f"seqlens_{side}": cu.diff() if seqused is None else seqused}


def _unstack(name: str, x: Tensor, *leading: str) -> tuple[Tensor, ...]:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != len(leading) + 3 or x.shape[-3] != len(name):
        raise ValueError(
            f"{name} must be ({', '.join(leading)}, {len(name)}, heads, dim), got {tuple(x.shape)}"
        )
    return x.unbind(-3)


def _real_tokens(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    return (torch.arange(x.shape[0], device=x.device) < cu_seqlens[-1]).view(-1, 1, 1)


def _result(out: Tensor, lse: Tensor | None) -> Result:
    return out if lse is None else (out, lse, None)
