"""An attention that shares nothing with attn, and the rule by which results are judged against it."""

import math
from typing import NamedTuple

import torch


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor


def product(equation, a, b):
    """Sums in float32 and rounds once, as PyTorch's 16-bit products do, without their slow CPU loops."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return torch.einsum(equation, a.to(wide), b.to(wide)).to(a.dtype)


def attend_one(
    q,
    k,
    v,
    *,
    causal=False,
    window_size=None,
    softmax_scale=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    attn_mask=None,
):
    """One sequence of (length, heads, dim) tensors, wholly in their own dtype but for a wider bias."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scale = 1 / math.sqrt(q.shape[-1]) if softmax_scale is None else softmax_scale
    scores = product("qhd,khd->hqk", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = window_size or (None, None)
    diagonal = len(k) - len(q)
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(diagonal)
    if right not in (None, -1):
        seen = seen.tril(diagonal + right)
    if left not in (None, -1):
        seen = seen.triu(diagonal - left)
    if alibi_slopes is not None:
        rows, keys = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
        scores = scores - alibi_slopes[:, None, None] * (rows[:, None] + diagonal - keys).abs()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        seen = seen & (attn_mask != -math.inf)
        scores = scores + attn_mask.masked_fill(attn_mask == -math.inf, 0)
    if sinks is not None:  # one more key, which every query sees, with a value of zero
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, len(q), 1)], -1)
        seen = torch.cat([seen, seen.new_ones(*seen.shape[:-1], 1)], -1)
        v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~blind, -math.inf)
    weights = scores.softmax(-1).masked_fill(blind, 0).to(q.dtype)
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return product("hqk,khd->qhd", weights, v), lse.masked_fill(blind[..., 0], -math.inf)


def attend(q, k, v, dout, dtype, spans_q=None, spans_kv=None, **options):
    """Forward and backward in `dtype`, one sequence at a time.

    Tensors are (batch, length, heads, dim) or (tokens, heads, dim). A span is a sequence's (start, length),
    counted over all tokens; the default is one for each row of a dense batch.
    """
    return _attend(q, k, v, dout, dtype, spans_q, spans_kv, **options)[0]


def _attend(q, k, v, dout, dtype, spans_q, spans_kv, **options):
    """Also gives the gradient of each option that requires one."""
    q, k, v = (x.detach().to(dtype).requires_grad_() for x in (q, k, v))
    learned = {
        name: x.detach().to(torch.promote_types(x.dtype, dtype)).requires_grad_()
        for name, x in options.items()
        if isinstance(x, torch.Tensor) and x.requires_grad
    }
    flat_q, flat_k, flat_v = (x.flatten(0, -3) for x in (q, k, v))
    spans_q = dense_spans(q) if spans_q is None else spans_q
    spans_kv = dense_spans(k) if spans_kv is None else spans_kv
    out = q.new_zeros(len(flat_q), q.shape[-2], v.shape[-1])
    lse = torch.full((len(flat_q), q.shape[-2]), -math.inf, dtype=torch.float64, device=q.device)
    for index, ((start_q, length_q), (start_kv, length_kv)) in enumerate(zip(spans_q, spans_kv, strict=True)):
        rows, keys = slice(start_q, start_q + length_q), slice(start_kv, start_kv + length_kv)
        own = options | learned
        if (slopes := own.get("alibi_slopes")) is not None:
            own["alibi_slopes"] = slopes.expand(len(spans_q), -1)[index]
        if (mask := own.get("attn_mask")) is not None:
            own["attn_mask"] = mask.expand(len(q), -1, q.shape[1], k.shape[1])[
                index, :, :length_q, :length_kv
            ]
        out[rows], row_lse = attend_one(flat_q[rows], flat_k[keys], flat_v[keys], **own)
        lse[rows] = row_lse.detach().T
    out = out.view(*q.shape[:-1], v.shape[-1])
    dq, dk, dv, *more = torch.autograd.grad(out, (q, k, v, *learned.values()), dout.to(dtype))
    return Result(out.detach(), lse.view(q.shape[:-1]).mT, dq, dk, dv), dict(zip(learned, more, strict=True))


def dense_spans(x, lengths=None):
    batch, length = x.shape[:2]
    return [(row * length, length if lengths is None else lengths[row]) for row in range(batch)]


def packed_spans(lengths):
    return [(sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def assert_matches(actual, q, k, v, dout, spans_q=None, spans_kv=None, **options):
    """Each tensor's error against float64 is at most twice plain PyTorch's in the same dtype, plus a floor.

    Entries of `actual` that are None are not judged. After dv come the gradients of options that require one.
    """
    exact, exact_more = _attend(q, k, v, dout, torch.float64, spans_q, spans_kv, **options)
    plain, plain_more = _attend(q, k, v, dout, q.dtype, spans_q, spans_kv, **options)
    for name, got in zip(exact_more, actual[5:], strict=True):
        assert (got.shape, got.dtype) == (options[name].shape, options[name].dtype), f"d{name} is {got.dtype}"
        assert_close(f"d{name}", got, exact_more[name], plain_more[name], q.dtype)
    for name, got, want, baseline in zip(Result._fields, actual[:5], exact, plain, strict=True):
        if got is None:
            continue
        assert got.shape == want.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(want.shape)}"
        assert got.dtype == (torch.float32 if name == "lse" else q.dtype), f"{name} is {got.dtype}"
        assert_close(name, got, want, baseline, q.dtype)


def assert_close(name, got, exact, plain, dtype):
    blind = exact == -math.inf
    assert torch.equal(got == -math.inf, blind), f"{name} has -inf in the wrong places"
    assert got[~blind].isfinite().all(), f"{name} is not finite"
    got, exact, plain = (x.detach().double()[~blind] for x in (got, exact, plain))
    if exact.numel():
        error = (got - exact).abs().max().item()
        allowed = 2 * (plain - exact).abs().max().item() + _floor(name, dtype, exact)
        assert error <= allowed, f"{name} is off by {error:.3g}; at most {allowed:.3g} is allowed"


def _floor(name, dtype, exact):
    """On a few tokens plain PyTorch can be exact by luck, so allow rounding at the tensor's own scale.

    That is one step of a 16-bit dtype, whose kernels accumulate in float32, and 32 steps of a wider one,
    where the order of summation shows.
    """
    if name == "lse":
        dtype = torch.float32
    steps = 1 if dtype.itemsize == 2 else 32
    return steps * torch.finfo(dtype).eps * max(1.0, exact.abs().max().item())
