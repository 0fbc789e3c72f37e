"""Read the fused path of `nn.MultiheadAttention`, which projects its input and its output itself."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from . import matmul
from .arguments import Arguments
from .errors import WrongForm
from .layout import read_layout
from .problem import Problem

if TYPE_CHECKING:
    from torch import Tensor

PARAMETERS = ("embed_dim", "num_head", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
_KEY_PADDING = 1  # of mask_type
_TOKENS_AT_ONCE = 4096


def read(call: Arguments) -> Problem:
    """A float mask is added to the scores, as the module documents and its other path does."""
    parts = zip("qkv", call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    q, k, v = (
        _heads(call, torch.nn.functional.linear(call[name], weight, bias)) for name, weight, bias in parts
    )
    problem = Problem(
        q,
        k,
        v,
        read_layout("q", q),
        read_layout("k", k),
        lambda result: {"out": _heads(call, _before_projection(call, result[0].detach()))},
        scale=q.shape[-1] ** -0.5,
        # Its projections round their products, then their sums with the bias, and for q the scaled sums.
        operand_error=max(matmul.operand_error(q), torch.finfo(q.dtype).eps),
    )
    if (mask := call["mask"]) is None:
        return problem
    mask = mask[:, None, None] if call["mask_type"] == _KEY_PADDING else mask
    mask = ~mask if mask.dtype == torch.bool else mask
    return replace(problem, bias=mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1]))


def _heads(call: Arguments, x: Tensor) -> Tensor:
    heads: Tensor = x.unflatten(-1, (call["num_head"], -1))
    return heads


def _before_projection(call: Arguments, out: Tensor) -> Any:
    """The operator is run again with no last projection. `out` must be that result, projected."""
    weight, bias = call["proj_weight"], call["proj_bias"]
    unchanged = torch.eye(len(weight), dtype=weight.dtype, device=weight.device), torch.zeros_like(bias)
    arguments = [call[name] for name in ("q", "k", "v", *PARAMETERS[:4])]
    options = call["mask"], call["need_weights"], call["average_attn_weights"], call["mask_type"]
    attended = torch.ops.aten._native_multi_head_attention(*arguments, *unchanged, *options)[0]
    step = max(matmul.operand_error(out), torch.finfo(out.dtype).eps, 16 * torch.finfo(torch.float32).eps)
    weight, bias = weight.double(), bias.double()
    for found, rows in zip(*(x.flatten(0, 1).split(_TOKENS_AT_ONCE) for x in (out, attended)), strict=True):
        rows = rows.double()
        error = (found - (rows @ weight.T + bias)).abs()
        bound = 2 * step * (rows.abs() @ weight.abs().T + bias.abs()) + torch.finfo(out.dtype).tiny
        if (~(error <= bound) & bound.isfinite()).any():
            raise WrongForm("out: it is not the projection of the operator's own attention")
    return attended
