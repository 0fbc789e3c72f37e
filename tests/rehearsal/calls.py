"""Calls without their data, which one process can note and another make again."""

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map


class Layout:
    """All that an argument check can see of a tensor."""

    def __init__(self, x):
        self.key = (x.shape, x.stride(), x.storage_offset() % 16, x.dtype, x.requires_grad)

    def __hash__(self):
        return hash(self.key)

    def __eq__(self, other):
        return self.key == other.key

    def on(self, device):
        shape, strides, offset, dtype, requires_grad = self.key
        x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if offset:
            x = x.new_empty(offset + x.untyped_storage().nbytes()).as_strided(shape, strides, offset)
        return x.requires_grad_(requires_grad)

    def empty(self):
        shape, strides, _, dtype, _ = self.key
        return torch.empty_strided(shape, strides, dtype=dtype)


def describe(value):
    return Layout(value) if isinstance(value, torch.Tensor) else value


def call_on(device, function, arguments, options):
    def tensor(value):
        return value.on(device) if isinstance(value, Layout) else value

    return function(*map(tensor, arguments), **tree_map(tensor, options))


class Fa4Call(NamedTuple):
    function: str  # of flash_attn.cute.interface
    arguments: tuple
    options: dict

    def make(self, interface):
        with FakeTensorMode(), torch.no_grad():
            call_on("cuda:0", getattr(interface, self.function), self.arguments, self.options)


def fa4_kernels(interface):
    """All that FA4 has compiled in this process, by the function that launches it and FA4's own key."""
    caches = {name: getattr(value, "compile_cache", None) for name, value in vars(interface).items()}
    return {
        (name, repr(key)): kernel
        for name, cache in caches.items()
        for key, kernel in getattr(cache, "cache", {}).items()
    }
