"""torch, imported at its first use. attn-qa lists the families' entry points in a Python that has none."""

import importlib
from typing import TYPE_CHECKING, Any

from . import tensors

__all__ = ["torch"]


class _Torch:
    def __getattr__(self, name: str) -> Any:
        value = getattr(tensors.torch or importlib.import_module("torch"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()
