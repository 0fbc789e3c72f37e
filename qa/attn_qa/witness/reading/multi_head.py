"""Read the fused path of `nn.MultiheadAttention`, which projects its input and its output itself.

Its attention is never returned. So the operator is run again with no last projection, on as many sequences at
a time as the checks' memory allows. That result is judged, and the job's must be its projection.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..lazy import torch
from . import matmul
from .arguments import Arguments
from .errors import TooLargeAPart, Unverifiable, WrongForm
from .layout import read_layout
from .problem import Part, Problem

if TYPE_CHECKING:
    from torch import Tensor

PARAMETERS = ("embed_dim", "num_head", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
TOO_LONG = "a sequence too long to be run again within the checks' memory"
OTHER_ANSWER = "another answer when its sequences are run again in parts"
_KEY_PADDING = 1  # of mask_type


def read(call: Arguments) -> Problem:
    """Nothing is computed yet."""
    q, k, v = (_heads(call, call[name]) for name in "qkv")
    return Problem(
        q,
        k,
        v,
        read_layout("q", q),
        read_layout("k", k),
        lambda result: {"out": _heads(call, result[0].detach())},
        scale=q.shape[-1] ** -0.5,
        bias=_spread(call, call["mask"], len(q)),
        # Its projections round their products, then their sums with the bias, and for q the scaled sums.
        operand_error=max(matmul.operand_error(q), torch.finfo(q.dtype).eps),
        parts=partial(_parts, call),
    )


def _heads(call: Arguments, x: Tensor) -> Tensor:
    heads: Tensor = x.unflatten(-1, (call["num_head"], -1))
    return heads


def _spread(call: Arguments, mask: Tensor | None, sequences: int) -> Tensor | None:
    """(sequences, heads, queries, keys)"""
    if mask is None:
        return None
    mask = mask[:, None, None] if call["mask_type"] == _KEY_PADDING else mask
    return mask.expand(sequences, call["num_head"], call["q"].shape[1], call["k"].shape[1])


def _parts(call: Arguments, answers: dict[str, Tensor], memory: int) -> Iterator[Part]:
    sequences, at_once = len(call["q"]), _sequences_at_once(call, memory)
    for first in range(0, sequences, at_once):
        some = slice(first, first + at_once)
        mask = call["mask"]
        if mask is not None and (call["mask_type"] == _KEY_PADDING or mask.dim() == 4) and len(mask) > 1:
            mask = mask[some]
        attended = _before_projection(call, some, mask)
        out = answers["out"][some].flatten(2)
        if not _is_projection(call, out, attended, memory // 2):
            if at_once < sequences and out.isfinite().all():  # Products of other sizes may round otherwise.
                raise Unverifiable(OTHER_ANSWER)
            raise WrongForm("out: it is not the projection of the operator's own attention")
        yield Part(first, _attention(call, some, mask), {"out": _heads(call, attended)})
        del attended


def _sequences_at_once(call: Arguments, memory: int) -> int:
    (_, length, width), size = call["q"].shape, call["q"].element_size()
    tokens, scores = length * width * size, call["num_head"] * length**2
    # The operator holds q, k and v twice, the scores and their softmax, and under a mask some copies more.
    to_run = 8 * tokens + scores * (2 * size if call["mask"] is None else 3 * size + 2)
    to_judge = 4 * tokens + scores * (call["mask"] is not None)
    at_once = min((memory - width**2 * size) // to_run, memory // 2 // to_judge)
    if at_once < 1:
        raise TooLargeAPart(TOO_LONG)
    return int(at_once)


def _before_projection(call: Arguments, some: slice, mask: Tensor | None) -> Tensor:
    weight, bias = call["proj_weight"], call["proj_bias"]
    attended: Tensor = torch.ops.aten._native_multi_head_attention(
        *(call[name][some] for name in "qkv"),
        *(call[name] for name in PARAMETERS[:4]),
        torch.eye(len(weight), dtype=weight.dtype, device=weight.device),
        torch.zeros_like(bias),
        mask,
        call["need_weights"],
        call["average_attn_weights"],
        call["mask_type"],
    )[0]
    return attended


def _is_projection(call: Arguments, out: Tensor, attended: Tensor, memory: int) -> bool:
    step = max(matmul.operand_error(out), torch.finfo(out.dtype).eps, 16 * torch.finfo(torch.float32).eps)
    at_once = max(1, memory // (10 * 8 * out.shape[2]))  # Up to ten float64 tensors of so many rows are held.
    for first in range(0, out.shape[2], at_once):
        columns = slice(first, first + at_once)
        weight, bias = call["proj_weight"][columns].double(), call["proj_bias"][columns].double()
        sizes = weight.abs()
        for found, rows in zip(*(x.flatten(0, 1).split(at_once) for x in (out, attended)), strict=True):
            rows = rows.double()
            error = (found[:, columns] - (rows @ weight.T + bias)).abs()
            bound = 2 * step * (rows.abs() @ sizes.T + bias.abs()) + torch.finfo(out.dtype).tiny
            if (~(error <= bound) & bound.isfinite()).any():
                return False
    return True


def _attention(call: Arguments, some: slice, mask: Tensor | None) -> Problem:
    """A float mask is added to the scores, as the module documents and its other path does."""
    parts = zip("qkv", call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    q, k, v = (
        _heads(call, torch.nn.functional.linear(call[name][some], weight, bias))
        for name, weight, bias in parts
    )
    sees = ~mask if mask is not None and mask.dtype == torch.bool else mask
    return replace(
        read(call),
        q=q,
        k=k,
        v=v,
        queries=read_layout("q", q),
        keys=read_layout("k", k),
        bias=_spread(call, sees, len(q)),
        parts=None,
    )
