"""Stay within the GPU's free memory, which other processes may share."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

_SMALL = 2**29  # Bytes. A case that needs no more is simply run.
_LEFT_FREE = 3 * 2**30  # For the libraries' own allocations, and for the neighbours.
_FOR_JUDGING = 2 * 2**30
_MOST_OF_THE_GPU = 0.6


class NoRoom(Exception):
    """For now."""


class TooLarge(Exception):
    """For this GPU, even when it is empty."""


def is_exhausted(error: BaseException) -> bool:
    pattern = r"out of memory|ALLOC_FAILED|ALLOCATION_FAILED|OUT_OF_MEMORY|can't allocate memory"
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or bool(
        re.search(pattern, str(error))
    )


@contextlib.contextmanager
def reserved(need: int, device: str) -> Iterator[None]:
    """Take the memory at once, so that two searches cannot each get half. A kernel may take half as much again."""
    if device != "cuda":
        yield
        return
    if need > _SMALL:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        if need > total * _MOST_OF_THE_GPU:
            raise TooLarge
        if need > free - _LEFT_FREE:
            raise NoRoom
        allowed = min(free - _LEFT_FREE, need * 3 // 2 + _FOR_JUDGING) + torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total))
    try:
        if need > _SMALL:
            torch.empty(need, dtype=torch.uint8, device=device)  # PyTorch's allocator keeps the block.
        yield
    finally:
        if need > _SMALL:
            torch.cuda.set_per_process_memory_fraction(1.0)


def release(device: str) -> None:
    if device == "cuda" and torch.cuda.memory_reserved() > 2 * _SMALL:
        torch.cuda.empty_cache()
