"""Whether Triton works here. It comes with PyTorch, but needs a C compiler, which slim images lack."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from attn.backends.base import describe_error


@functools.cache
def problem(device: torch.device) -> str | None:
    """Why Triton can build no kernel for `device`, if it cannot."""
    try:
        importlib.import_module("attn.backends.guards").build_nothing(device)
    except Exception as error:
        return describe_error(error).splitlines()[0]
    return None


def has_guards(device: torch.device) -> bool:
    return device.type == "cuda" and not problem(device)


def guards_for(x: Tensor) -> ModuleType | None:
    """`attn.backends.guards`, for one launch in place of several."""
    if not has_guards(x.device):
        return None
    import attn.backends.guards as guards

    return guards
