"""FlashAttention's decoding call: append to a cache in place, then attend to it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attn.compat import rotary
from attn.compat.arguments import attend, bound, one_table, options_of, scalar
from attn.compat.cache import Cache
from attn.compat.functions import attend_packed
from attn.spec.operands import Operands, check_agreement, check_ranks
from attn.spec.options import check_options


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    **fa3: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`k` and `v` are written after each row's first `cache_seqlens` tokens, which stays as it is.

    With rotary tables, `k` and `q` are first rotated by those positions. There is no backward.
    """
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits, **fa3)
    packed = cu_seqlens_q is not None
    check_ranks(q, k_cache, v_cache, "thd" if packed else "bshd", paged=True)
    check_agreement(Operands(q, k_cache, v_cache).metadata(), paged=True)
    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    table = one_table(block_table, page_table)
    cache = Cache.of(k_cache, v_cache, batch, cache_seqlens, cache_batch_idx, cache_leftpad, table)
    if k is None and v is None:
        if rotary_cos is not None or rotary_sin is not None:
            raise ValueError("rotary_cos and rotary_sin apply only with a new k and v")
        if cache_batch_idx is not None or cache_leftpad is not None:  # `attention` checks the rest
            cache = cache.checked(0)
    elif packed or cu_seqlens_k_new is not None:
        raise NotImplementedError("cu_seqlens_q and cu_seqlens_k_new are not supported with a new k and v")
    elif k is None or v is None or cache_seqlens is None:
        raise ValueError("appending needs k, v and cache_seqlens")
    else:
        window = check_options(options["causal"], options["window_size"])
        cache.check_new(k, v)
        if rotary_cos is None and rotary_sin is None:
            cache = cache.checked(k.shape[1])
        else:
            tables = rotary.checked_tables(rotary_cos, rotary_sin, q)
            # Without a mask, FA2 puts every query at the first new position.
            advancing = 1 if window.left is None and window.right is None else q.shape[1]
            cache = cache.checked(k.shape[1], last_rotated=len(tables[0]) - max(advancing, k.shape[1]))
            interleaved = scalar(rotary_interleaved)
            q = rotary.rotate(q, *tables, cache.positions(advancing), interleaved)
            k = rotary.rotate(k, *tables, cache.positions(k.shape[1]), interleaved)
        cache = cache.append(k, v)

    keys, values, options["block_table"], options["seqlens_kv"] = cache.for_attention(needs_table=packed)
    if packed:
        options.update(qkv_format="thd", cu_seqlens_q=cu_seqlens_q, max_seqlen_q=bound(max_seqlen_q))
    elif options["block_table"] is None and cache_seqlens is not None and q.shape[1] == keys.shape[1]:
        options["seqlens_q"] = torch.full_like(
            cache.lengths, q.shape[1]
        )  # or it would look like an oversight
    if cache_seqlens is None and options["block_table"] is None:
        del options["seqlens_kv"]
    out, lse = (attend_packed if packed else attend)(q, keys, values, return_softmax_lse, options)
    return out if lse is None else (out, lse)
