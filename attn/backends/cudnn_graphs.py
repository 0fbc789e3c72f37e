"""Hand tensors to cuDNN's dense and packed graphs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attn.backends import cudnn_plans, cudnn_sequences
from attn.backends.base import Forward, Gradients
from attn.backends.cudnn_plans import KEY_SIDE, Problem, Slot
from attn.backends.cudnn_routes import batch_bucket, length_bucket
from attn.call import Call, Offsets, lse_shape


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
        cudnn_plans.execute(self._frontend, problem, dict(enumerate(tensors, Slot.Q)), seeds)


class PackedGraphs:
    """Serves dense input too, as a packed batch of equal lengths. cuDNN keeps this LSE token-major."""

    def __init__(self, frontend: Any, takes_prefix_sums: bool) -> None:
        self._frontend = frontend
        self._takes_prefix_sums = takes_prefix_sums

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None) -> Forward:
        out, lse = q.new_empty(*q.shape[:-1], call.dim_v), q.new_empty(q.shape[:-1], dtype=torch.float32)
        seeds = _draw_seeds(call)
        tensors = (*map(_token_major, (q, k, v)), out.flatten(0, -3), lse.view(-1, call.heads_q, 1))
        problem, sequences = self._prepare(tensors, call, offsets)
        operands = dict(enumerate(tensors, Slot.Q)) | sequences.operands
        cudnn_plans.execute(self._frontend, problem, operands, seeds)
        if sequences.hidden_q is not None:
            operands[Slot.OUT].masked_fill_(sequences.hidden_q, 0)
            operands[Slot.LSE].masked_fill_(sequences.hidden_q, -math.inf)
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
        dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        # A tensor shares its offsets with its gradient, so it must be as tight as that is.
        tensors = tuple(
            x.contiguous().flatten(0, -3) for x in (q, k, v, out, lse.mT.unsqueeze(-1), dout, dq, dk, dv)
        )
        problem, sequences = self._prepare(tensors, call, offsets)
        operands = dict(enumerate(tensors, Slot.Q)) | sequences.operands
        if sequences.hidden_q is not None:  # whole tiles are loaded, hidden rows among them
            operands[Slot.LSE] = operands[Slot.LSE].masked_fill(sequences.hidden_q, 0)
        cudnn_plans.execute(self._frontend, problem, operands, seeds)
        for slot in (Slot.DQ, Slot.DK, Slot.DV):
            if (hidden := sequences.hidden_kv if slot in KEY_SIDE else sequences.hidden_q) is not None:
                operands[slot].masked_fill_(hidden, 0)
        return dq, dk, dv

    def _prepare(
        self, tensors: tuple[Tensor, ...], call: Call, offsets: Offsets | None
    ) -> tuple[Problem, cudnn_sequences.Sequences]:
        extent, tokens = call.extent, (tensors[0].shape[0], tensors[1].shape[0])
        length_q, length_kv = length_bucket(extent.max_q), length_bucket(extent.max_kv)
        if call.causal or call.windowed:  # cuDNN's masks expect room for as many keys as queries
            length_kv = max(length_q, length_kv)
        strides = []
        for slot, x in enumerate(tensors, Slot.Q):
            by_token, by_head = _strides(x)
            strides.append(((length_kv if slot in KEY_SIDE else length_q) * by_token, by_token, by_head))
        problem = _problem(call, (batch_bucket(extent.batch), length_q, length_kv), strides, packed=True)
        if problem.is_backward:
            problem = problem._replace(tokens=(length_bucket(tokens[0]), length_bucket(tokens[1])))
        elif self._takes_prefix_sums and not (call.dropout_p or call.has_blind_rows):
            problem = problem._replace(prefix_sums=True)
        return problem, cudnn_sequences.prepare(problem, call, offsets, tokens)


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


def _strides(x: Tensor) -> tuple[int, int]:
    """Between tokens and between heads. An axis of one entry has any stride, and must not make a new plan."""
    (tokens, heads, dim), (by_token, by_head, _) = x.shape, x.stride()
    by_head = by_head if heads > 1 else dim
    return by_token if tokens > 1 else heads * by_head, by_head
