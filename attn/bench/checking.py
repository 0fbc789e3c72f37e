"""Nothing is timed until it agrees with float32 attention under an explicit mask."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn.bench.contenders import Inputs

# Of the error's norm over the tensor's. Rounding to bfloat16 alone gives 0.002.
TOLERANCE = 0.01


class WrongResult(Exception):
    pass


def expected(inputs: Inputs) -> list[Tensor]:
    """The output, and in training the three gradients, as (tokens, heads, dim)."""
    shape = inputs.shape
    queries, keys = zip(*shape.sequences, strict=True)
    q, k, v, dout = (x.detach() for x in (*inputs.qkv, inputs.dout))
    if shape.page_size:
        k, v = (x[inputs.options["block_table"]].flatten(1, 2) for x in (k, v))
    if shape.is_cache:
        k, v = (torch.cat([row[:used] for row, used in zip(x, keys, strict=True)]) for x in (k, v))
    tensors = zip((q, k, v, dout), (queries, keys, keys, queries), strict=True)
    rows = zip(*(x.flatten(0, -3).split(sizes) for x, sizes in tensors), strict=True)
    sequences = ((q, k, v, dout if inputs.training else None) for q, k, v, dout in rows)
    if (
        shape.softcap
        or shape.alibi
        or shape.sinks
        or shape.mask
        or shape.ahead
        or (shape.key_lengths and 0 in queries)
    ):
        results = [_head_by_head(inputs, number, *each) for number, each in enumerate(sequences)]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]
    return of_sequences(sequences, shape.causal, inputs.left)


def _head_by_head(
    inputs: Inputs, number: int, q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None
) -> list[Tensor]:
    """One sequence, with what scaled_dot_product_attention lacks. It holds one head's scores at a time."""
    shape, extras = inputs.shape, inputs.extras
    q, k, v = (x.detach().float().requires_grad_(dout is not None) for x in (q, k, v))
    places = torch.arange(max(len(q), len(k)), device=q.device)
    ahead = places[: len(k)] - places[: len(q), None] - (len(k) - len(q))
    hidden = ahead > (len(k) if shape.right is None else shape.right)
    hidden |= -ahead >= (shape.window or len(k))
    outs = []
    for head in range(shape.heads):
        key_head = head * k.shape[1] // shape.heads
        scores = q[:, head] @ k[:, key_head].T * shape.dim**-0.5
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        if shape.alibi:
            scores = scores - extras["alibi_slopes"][head] * ahead.abs()
        if shape.mask:
            scores = scores + extras["attn_mask"].expand(shape.batch, shape.heads, -1, -1)[number, head]
        sink = scores.new_full((len(q), 1), float(extras["sinks"][head]) if shape.sinks else -math.inf)
        out = torch.cat((sink, scores.masked_fill(hidden, -math.inf)), 1).softmax(1)[:, 1:] @ v[:, key_head]
        if dout is not None:
            out.backward(dout[:, head].float())
        outs.append(out.detach())
    return [torch.stack(outs, 1), *(x.grad for x in (q, k, v) if x.grad is not None)]


def of_sequences(sequences: Iterable[Sequence[Any]], causal: bool, left: int | None = None) -> list[Tensor]:
    """Each sequence is its q, k, v, and the output's gradient or None."""
    results = []
    for *qkv, dout in sequences:
        q, k, v = (x.detach().float().requires_grad_(dout is not None) for x in qkv)
        if not len(q):
            continue
        seen = None
        if causal:
            seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
            seen = seen if left is None else seen.triu(len(k) - len(q) - left)
        spread = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
        out = scaled_dot_product_attention(next(spread), next(spread), next(spread), seen)[0].transpose(0, 1)
        gradients = () if dout is None else torch.autograd.grad(out, (q, k, v), dout.float())
        results.append((out.detach(), *gradients))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def check(actual: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    for name, got, want in zip(("out", "dq", "dk", "dv"), actual, wanted, strict=False):
        error = float((got.detach().flatten(0, -3) - want).norm() / want.norm().clamp(min=1e-3))
        if not error <= TOLERANCE:
            raise WrongResult(f"{name} has a relative error of {error:.3g}; at most {TOLERANCE} is allowed")
