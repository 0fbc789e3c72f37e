"""FlashAttention 3's public functions on a CPU. PLANTED names their faults, and `plant` one for a call."""

import itertools
import os
import time

import flash_attn_3_cuda
import torch

from qa.witness.verify import flash_like

PLANTED = os.environ.get("PLANTED", "").split()
_plans = {}
_calls = itertools.count()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, spans, options, keywords):
        out = flash_like.unwritten((*q.shape[:-1], v.shape[-1]), q.dtype)
        lse = flash_like.unwritten(q.shape[:-1], torch.float32)
        for rows, keys in spans:
            out[rows], sums = flash_like.forward(q[rows], k[keys], v[keys], *options, **keywords)
            lse[rows] = sums.T
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.call = spans, options, keywords
        return out, lse.mT

    @staticmethod
    def backward(ctx, dout, _):
        flash_attn_3_cuda.bwd(dout)
        (q, k, v, out, lse), (spans, options, keywords) = ctx.saved_tensors, ctx.call
        if "cache" in PLANTED:
            plan = _plans.setdefault((q.shape, k.shape, v.shape, q.dtype), dout.is_contiguous())
            dout = dout if plan == dout.is_contiguous() else dout.flip(-1)
        dq, dk, dv = (flash_like.unwritten(x.shape, x.dtype) for x in (q, k, v))
        for rows, keys in spans:
            given = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows].T
            dq[rows], dk[keys], dv[keys] = flash_like.backward(*given, *options, **keywords)
        if "race" in PLANTED:
            dq = _nudged(dq, next(_calls) % 2)
        return dq, dk, dv, None, None, None


def _nudged(x, steps):
    """In its last bit, of the first element of each row."""
    x = x.detach().clone()
    x.view(torch.int16)[..., 0] ^= steps
    return x


def _attend(
    q,
    k,
    v,
    spans_q,
    spans_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
    plant=None,
    **descales,
):
    assert not descales, "this build has no FP8"
    assert softmax_scale != 0, "flash_like takes a scale of 0 for none"
    if softcap and "crash" in PLANTED:
        os.abort()
    if plant == "hang":
        time.sleep(3600)
    if plant == "stray write":
        k.data.as_strided((1,), (1,), k.storage_offset() - 1).fill_(3)
    if plant == "exhaustion":
        raise RuntimeError("CUDA out of memory")
    if plant != "fallback":
        flash_attn_3_cuda.fwd(q)
    options = softmax_scale, window_size[0], 0 if causal else window_size[1], softcap
    spans = list(zip(spans_q, spans_k, strict=True))
    out, lse = _Attend.apply(q, k, v, spans, options, {"chunk": attention_chunk})
    if "unused" in PLANTED:
        out = out + 0 * v.detach().float().sum().to(out.dtype).clamp(-1, 1)
    if "batch" in PLANTED and not q.requires_grad:
        out = _nudged(out, len(spans) > 1)
    if "future" in PLANTED and not q.requires_grad:
        out = _nudged(out, int(v[spans_k[0]][-1:].sum() > 0))
    return (out, lse) if return_attn_probs else out


def flash_attn_func(q, k, v, **options):
    return _attend(q, k, v, flash_like.spans(q, None, None), flash_like.spans(k, None, None), **options)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None, **options
):
    spans = flash_like.spans(q, cu_seqlens_q, seqused_q), flash_like.spans(k, cu_seqlens_k, seqused_k)
    assert all(len(q[rows]) <= max_seqlen_q for rows in spans[0])
    assert all(len(k[rows]) <= max_seqlen_k for rows in spans[1])
    return _attend(q, k, v, *spans, **options)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    page_table=None,
    cu_seqlens_q=None,
    max_seqlen_q=None,
    return_softmax_lse=False,
    **options,
):
    added, spans = 0 if k is None else k.shape[1], []
    for b, length in enumerate(cache_seqlens.tolist()):
        rows = torch.arange(0 if cache_leftpad is None else cache_leftpad[b], length + added)
        slots = torch.full_like(rows, b if cache_batch_idx is None else cache_batch_idx[b])
        if page_table is not None:
            slots, rows = page_table[b, rows // k_cache.shape[1]], rows % k_cache.shape[1]
        if added:
            k_cache[slots[-added:], rows[-added:]], v_cache[slots[-added:], rows[-added:]] = k[b], v[b]
        spans.append((slots, rows))
    spans_q = flash_like.spans(q, cu_seqlens_q, None)
    return _attend(q, k_cache, v_cache, spans_q, spans, return_attn_probs=return_softmax_lse, **options)
