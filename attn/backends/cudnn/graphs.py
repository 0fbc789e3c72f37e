"""Hand tensors to cuDNN's dense and packed graphs."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from attn.backends.base import Forward, Gradients
from attn.backends.cudnn import plans, sequences
from attn.backends.cudnn.plans import KEY_SIDE, Problem, Slot
from attn.backends.cudnn.routes import batch_bucket, length_bucket
from attn.spec.call import Call, Offsets, lse_shape

_Strides: TypeAlias = tuple[int, int]  # between tokens, and between heads


class DenseGraphs:
    def __init__(self, frontend: Any) -> None:
        self._frontend = frontend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None) -> Forward:
        out, lse = q.new_empty(*q.shape[:-1], call.dim_v), q.new_empty(lse_shape(q), dtype=torch.float32)
        seeds = _draw_seeds(call)
        self._run((q, k, v, out, lse), call, seeds)
        return out, lse, seeds

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
    ) -> Gradients:
        out, lse, seeds = saved
        gradients = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        self._run((q, k, v, out, lse, dout, *gradients), call, seeds)
        return gradients

    def _run(self, tensors: tuple[Tensor, ...], call: Call, seeds: Tensor | None) -> None:
        extent = call.extent
        strides = [x.stride()[:3] for x in tensors]
        strides[Slot.LSE - Slot.Q] = (call.heads_q * extent.max_q, 1, extent.max_q)
        problem = _problem(call, (extent.batch, extent.max_q, extent.max_kv), strides, packed=False)
        plans.execute(self._frontend, problem, dict(enumerate(tensors, Slot.Q)), seeds)


class PackedGraphs:
    """Serves dense input too, as a packed batch of equal lengths. cuDNN keeps this LSE token-major.

    A plan takes only addresses from its operands, so tensors are reshaped only where that moves data.
    """

    def __init__(self, frontend: Any, takes_prefix_sums: bool) -> None:
        self._frontend = frontend
        self._takes_prefix_sums = takes_prefix_sums

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None) -> Forward:
        rows, tokens, seeds = q.shape[:-1], _tokens(q, k, call), _draw_seeds(call)
        out, lse = q.new_empty((*rows, call.dim_v)), q.new_empty(rows, dtype=torch.float32)
        strides = None
        if not (q.is_contiguous() and k.is_contiguous() and v.is_contiguous()):
            q, k, v = _token_major(q), _token_major(k), _token_major(v)
            strides = _strides(q), _strides(k), _strides(v)
        problem = _packed_forward(call, strides, self._takes_prefix_sums)
        shown = sequences.prepare(problem, call, offsets, tokens)
        operands = dict(enumerate((q, k, v, out, lse), Slot.Q)) | shown.operands
        plans.execute(self._frontend, problem, operands, seeds)
        _fill(out, shown.hidden_q, 0)
        _fill(lse, shown.hidden_q, -math.inf)
        return out, lse.mT, seeds

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
    ) -> Gradients:
        out, lse, seeds = saved
        # A tensor shares its offsets with its gradient, so it must be as tight as that is.
        q, k, v, out, lse, dout = [x.contiguous() for x in (q, k, v, out, lse.mT, dout)]
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tokens = _tokens(q, k, call)
        problem = _packed_backward(call, tokens)
        shown = sequences.prepare(problem, call, offsets, tokens)
        if shown.hidden_q is not None:  # whole tiles are loaded, hidden rows among them
            lse = lse.view(tokens[0], -1).masked_fill(shown.hidden_q, 0)
        operands = dict(enumerate((q, k, v, out, lse, dout, dq, dk, dv), Slot.Q)) | shown.operands
        plans.execute(self._frontend, problem, operands, seeds)
        _fill(dq, shown.hidden_q, 0)
        _fill(dk, shown.hidden_kv, 0)
        _fill(dv, shown.hidden_kv, 0)
        return dq, dk, dv


@functools.lru_cache(maxsize=4096)
def _packed_forward(call: Call, strides: tuple[_Strides, ...] | None, takes_prefix_sums: bool) -> Problem:
    """`strides` are those of q, k and v, unless all are contiguous."""
    q, k, v, out, lse = _tight_strides(call)
    problem = _packed_problem(call, (*(strides or (q, k, v)), out, lse))
    plain = not (call.dropout_p or call.has_blind_rows or call.extent.has_empty)
    return problem._replace(prefix_sums=takes_prefix_sums and plain)


@functools.lru_cache(maxsize=4096)
def _packed_backward(call: Call, tokens: tuple[int, int]) -> Problem:
    q, k, v, out, lse = _tight_strides(call)
    problem = _packed_problem(call, (q, k, v, out, lse, out, q, k, v))
    return problem._replace(tokens=(length_bucket(tokens[0]), length_bucket(tokens[1])))


def _packed_problem(call: Call, strides: tuple[_Strides, ...]) -> Problem:
    length_q, length_kv = length_bucket(call.extent.max_q), length_bucket(call.extent.max_kv)
    if call.causal or call.windowed:  # cuDNN's masks expect room for as many keys as queries
        length_kv = max(length_q, length_kv)
    with_batch = [
        ((length_kv if slot in KEY_SIDE else length_q) * by_token, by_token, by_head)
        for slot, (by_token, by_head) in enumerate(strides, Slot.Q)
    ]
    return _problem(call, (batch_bucket(call.extent.batch), length_q, length_kv), with_batch, packed=True)


def _tight_strides(call: Call) -> list[_Strides]:
    """Of q, k, v, the output and the LSE."""
    heads = (call.heads_q, call.heads_kv, call.heads_kv, call.heads_q, call.heads_q)
    dims = (call.dim_qk, call.dim_qk, call.dim_v, call.dim_v, 1)
    return [(count * dim, dim) for count, dim in zip(heads, dims, strict=True)]


def _tokens(q: Tensor, k: Tensor, call: Call) -> tuple[int, int]:
    return q.numel() // (call.heads_q * call.dim_qk), k.numel() // (call.heads_kv * call.dim_qk)


def _fill(x: Tensor, hidden: Tensor | None, value: float) -> None:
    if hidden is not None:
        x.view(len(hidden), -1).masked_fill_(hidden, value)


def _problem(call: Call, sizes: tuple[int, int, int], strides: list[Any], *, packed: bool) -> Problem:
    assert call.gpu is not None
    return Problem(
        call.device,
        call.gpu.sm,
        call.dtype,
        *sizes,
        call.heads_q,
        call.heads_kv,
        call.dim_qk,
        call.dim_v,
        tuple(strides),
        call.scale,
        call.left,
        call.right,
        (call.causal or call.windowed)
        and call.extent.square,  # top-left is then the same, and allows dropout
        call.dropout_p,
        call.deterministic and len(strides) > Slot.LSE,
        packed,
    )


def _draw_seeds(call: Call) -> Tensor | None:
    """From PyTorch's generator, so that seeding, checkpointing and CUDA graphs treat it as any dropout."""
    return torch.randint(2**31, (2,), device=call.device) if call.dropout_p else None


def _token_major(x: Tensor) -> Tensor:
    """(tokens, heads, dim) with each token's heads together. Slices of a fused projection are not copied."""
    x = x.flatten(0, -3)
    by_token, by_head = _strides(x)
    _, heads, dim = x.shape
    return x if by_head >= dim and by_token >= heads * by_head else x.contiguous()


def _strides(x: Tensor) -> _Strides:
    """An axis of one entry has any stride, and must not make a new plan."""
    (tokens, heads, dim), (by_token, by_head, _) = x.shape, x.stride()
    by_head = by_head if heads > 1 else dim
    return by_token if tokens > 1 else heads * by_head, by_head
