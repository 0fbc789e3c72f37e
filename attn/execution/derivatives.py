"""Kernels have one derivative, in reverse mode. Asking for another must raise, and never give zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from attn import torch_private

NO_TRANSFORMS = "attn supports neither forward-mode AD nor torch.func's transforms"
_Gradients = TypeVar("_Gradients")


def first_order(compute: Callable[[], _Gradients], *sources: Tensor | None) -> _Gradients:
    """For a backward: the results of `compute`, which raise if they are differentiated in turn.

    `sources` must lead to everything that they depend on, as forward's output and its gradient do. PyTorch's
    `once_differentiable` is not enough. It overlooks saved tensors, and `torch.autograd.grad` passes it by.
    """
    if not torch.is_grad_enabled():
        return compute()
    return _Final.apply(compute, *sources)  # type: ignore[no-any-return]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("the second derivative of attn's attention is not implemented")


def refuse_transforms(tensors: Iterable[Tensor | None]) -> None:
    """A kernel would drop a tangent, and under `vmap` a tensor hides that it requires a gradient."""
    for x in tensors:
        if x is not None and torch_private.is_transformed(x):
            raise NotImplementedError(NO_TRANSFORMS)
