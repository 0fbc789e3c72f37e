"""Work something out from tensors at a pass's first layer, and let the other layers have it."""

from __future__ import annotations

from typing import Generic, TypeVar

import torch
from torch import Tensor

from attn import torch_private

_Result = TypeVar("_Result")


class Reused(Generic[_Result]):
    """Serves each layer once, so a write between two passes counts even where PyTorch keeps no note of it."""

    def __init__(self, layer: object, tensors: tuple[Tensor | None, ...], result: _Result) -> None:
        self._tensors = tensors
        self._stamps = [_stamp(x) for x in tensors]
        self._served = {id(layer)}
        self.result = result

    def serves(self, layer: object, tensors: tuple[Tensor | None, ...]) -> bool:
        """Whether `result` holds for these tensors. Never waits for a GPU."""
        if not all(map(_is_unchanged, tensors, self._tensors, self._stamps)):
            return False
        is_new = id(layer) not in self._served
        self._served.add(id(layer))
        return is_new or all(x is None or x.is_cpu for x in tensors)  # those are compared by their values


def _stamp(x: Tensor | None) -> Tensor | int | None:
    if x is None:
        return None
    return x.clone() if x.is_cpu else torch_private.version(x)


def _is_unchanged(x: Tensor | None, earlier: Tensor | None, stamp: Tensor | int | None) -> bool:
    if x is None or x is not earlier:
        return x is earlier
    return torch.equal(x, stamp) if isinstance(stamp, Tensor) else torch_private.version(x) == stamp
