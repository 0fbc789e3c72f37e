"""Nothing is timed until it agrees with float32 attention under an explicit mask."""

from __future__ import annotations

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
    tensors = zip((*inputs.qkv, inputs.dout), (queries, keys, keys, queries), strict=True)
    rows = zip(*(x.detach().flatten(0, -3).split(sizes) for x, sizes in tensors), strict=True)
    sequences = ((q, k, v, dout if inputs.training else None) for q, k, v, dout in rows)
    return of_sequences(sequences, shape.causal, inputs.left)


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
