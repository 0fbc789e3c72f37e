"""Stand-ins with FlashAttention's signatures and its rounding: float32 sums, 16-bit weights and results."""

import itertools
import math

import torch


def scores(q, k, scale, left, right, softcap=0.0, slopes=None, chunk=0, slope_from_first_key=False):
    """(heads, queries, keys), and the derivative of the softcap."""
    s = torch.einsum("qhd,khd->hqk", q.float(), expand(k, q)) * (scale or q.shape[-1] ** -0.5)
    slope = 1.0
    if softcap:
        slope = 1 - torch.tanh(s / softcap) ** 2
        s = softcap * torch.tanh(s / softcap)
    row, column = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if slopes is not None:
        s = s + slopes[:, None, None] * (column if slope_from_first_key else -(row - column).abs())
    if left is not None and left >= 0:
        s = s.masked_fill(column < row - left, -math.inf)
    if right is not None and right >= 0:
        s = s.masked_fill(column > row + right, -math.inf)
    if chunk:
        s = s.masked_fill(column // chunk != row // chunk, -math.inf)
    return s, slope


def expand(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def forward(q, k, v, *options, sinks=None, **keywords):
    s, _ = scores(q, k, *options, **keywords)
    sink = torch.full((len(s),), -math.inf) if sinks is None else sinks.float()
    s = torch.cat((s, sink[:, None, None].expand(-1, len(q), 1)), -1)
    top = s.amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (s - top).exp()
    total = weights.sum(-1, keepdim=True)
    out = weights[..., :-1].to(q.dtype).float() @ expand(v, q).transpose(0, 1) / total.clamp(min=1)
    return out.transpose(0, 1).to(q.dtype), (top + total.log())[..., 0]


def backward(dout, q, k, v, out, lse, scale, *options, dlse=None, **keywords):
    s, slope = scores(q, k, scale, *options, **keywords)
    scale = scale or q.shape[-1] ** -0.5
    weights = (s - lse.nan_to_num(neginf=0)[..., None]).exp()
    delta = (dout.float() * out.float()).sum(-1).T - (0 if dlse is None else dlse)
    dweights = torch.einsum("qhd,khd->hqk", dout.float(), expand(v, q))
    ds = (weights * (dweights - delta[..., None]) * slope).to(q.dtype).float()
    dq = torch.einsum("hqk,khd->qhd", ds, expand(k, q)) * scale
    dk = torch.einsum("hqk,qhd->khd", ds, q.float()) * scale
    dv = torch.einsum("hqk,qhd->khd", weights.to(q.dtype).float(), dout.float())
    # As FA2 does, round each query head's share before adding up the group.
    return dq.to(q.dtype), *(x.to(q.dtype).unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))


def spans(x, offsets, used):
    """An index into `x` for each sequence."""
    if offsets is None:
        return [(b, slice(x.shape[1] if used is None else used[b])) for b in range(len(x))]
    bounds = itertools.pairwise(offsets.tolist())
    return [(slice(a, b if used is None else a + used[i]),) for i, (a, b) in enumerate(bounds)]


def unwritten(shape, dtype):
    return torch.full(shape, math.nan, dtype=dtype)


def fa4_forward(
    q,
    k,
    v,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_q=None,
    seqused_k=None,
    max_seqlen_q=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    softcap=None,
    window_size_left=None,
    window_size_right=None,
    learnable_sink=None,
    score_mod=None,
    return_lse=True,
    novelty=0,
):
    if page_table is not None:
        k, v = (x[page_table.clamp(0, len(x) - 1)].flatten(1, 2) for x in (k, v))
    out, lse = unwritten((*q.shape[:-1], v.shape[-1]), q.dtype), unwritten(q.shape[:-1], torch.float32)
    options = softmax_scale, window_size_left, 0 if causal else window_size_right, softcap
    for rows, keys in zip(spans(q, cu_seqlens_q, seqused_q), spans(k, cu_seqlens_k, seqused_k), strict=True):
        out[rows], sums = forward(q[rows], k[keys], v[keys], *options, sinks=learnable_sink)
        lse[rows] = sums.T
    return out, lse.mT.contiguous() if return_lse else None, None, None, None


def fa4_backward(
    q,
    k,
    v,
    out,
    dout,
    lse,
    softmax_scale=None,
    causal=False,
    softcap=0.0,
    window_size_left=None,
    window_size_right=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_q=None,
    seqused_k=None,
    dlse=None,
    learnable_sink=None,
):
    dq, dk, dv = (unwritten(x.shape, x.dtype) for x in (q, k, v))
    options = softmax_scale, window_size_left, 0 if causal else window_size_right, softcap
    dlse, dsink = torch.zeros_like(lse) if dlse is None else dlse, 0
    for rows, keys in zip(spans(q, cu_seqlens_q, seqused_q), spans(k, cu_seqlens_k, seqused_k), strict=True):
        sums, dsums = lse.mT[rows], dlse.mT[rows]
        dq[rows], dk[keys], dv[keys] = backward(
            dout[rows], q[rows], k[keys], v[keys], out[rows], sums.T, *options, dlse=dsums.T
        )
        if learnable_sink is not None:
            delta = (dout[rows].float() * out[rows].float()).sum(-1) - dsums
            dsink -= ((learnable_sink - sums).exp() * delta).sum(0)
    return (dq, dk, dv) if learnable_sink is None else (dq, dk, dv, dsink.to(learnable_sink.dtype))


def fa2_forward(*args):
    """Of 2.7 and later: it names no parameter, and marks a row that sees no key with +inf."""
    q, k, v, _, slopes, _, scale, causal, left, right, softcap, _, _ = args
    options = scale, left, 0 if causal else right, softcap, slopes
    results = [forward(*each, *options, slope_from_first_key=causal) for each in zip(q, k, v, strict=True)]
    out, lse = map(torch.stack, zip(*results, strict=True))
    return [out, lse.nan_to_num(neginf=math.inf), None, None]


def fa2_backward(*args):
    *tensors, dq, dk, dv, slopes, _, scale, causal, left, right, softcap, _, _, _ = args
    options = scale, left, 0 if causal else right, softcap, slopes
    for b, each in enumerate(zip(*tensors, strict=True)):
        dq[b], dk[b], dv[b] = backward(*each, *options, slope_from_first_key=causal)
    return [dq, dk, dv, None]


def rotate(x, cos, sin, positions, interleaved):
    turn = torch.complex(cos[positions].float(), sin[positions].float())[:, None]
    width = 2 * cos.shape[1]
    pairs = x[..., :width].float().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    turned = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * turn
    turned = torch.stack((turned.real, turned.imag), -1 if interleaved else -2).flatten(-2)
    return torch.cat((turned.to(x.dtype), x[..., width:]), -1)


def fa2_cached(*args):
    q, k, v, k_new, v_new, lengths, cos, sin, entries, padding, table, _, _, scale, causal, *rest = args
    left, right, softcap, interleaved, _ = rest
    results = []
    for b, query in enumerate(q):
        length, added = int(lengths[b]), 0 if k_new is None else k_new.shape[1]
        rows = torch.arange(0 if padding is None else padding[b], length + added)
        slots = torch.full_like(rows, b if entries is None else entries[b])
        if table is not None:
            slots, rows = table[b, rows // k.shape[1]], rows % k.shape[1]
        if added:
            key = k_new[b]
            if cos is not None:
                key = rotate(key, cos, sin, length + torch.arange(added), interleaved)
                query = rotate(query, cos, sin, length + torch.arange(len(query)) * causal, interleaved)
            k[slots[-added:], rows[-added:]], v[slots[-added:], rows[-added:]] = key, v_new[b]
        results.append(
            forward(query, k[slots, rows], v[slots, rows], scale, left, 0 if causal else right, softcap)
        )
    return list(map(torch.stack, zip(*results, strict=True)))
