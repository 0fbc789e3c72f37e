"""Stay within the GPU's free memory, which other processes may share."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from ..reading.errors import OUT_OF_MEMORY

_SMALL = 2**29  # Bytes. A case that needs no more is simply run.
_LEFT_FREE = 3 * 2**30  # For the libraries' own allocations, and for the neighbours.
_FOR_JUDGING = 2 * 2**30
_MOST_OF_THE_GPU = 0.6


class TooLarge(Exception):
    """Waiting for the GPU to empty would not help."""


def is_exhausted(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or bool(OUT_OF_MEMORY.search(str(error)))
        or is_exhausted(error.__cause__)
    )


@contextlib.contextmanager
def reserved(need: int, device: str) -> Iterator[None]:
    """Take the memory at once, so that two searches cannot each get half. A kernel may add half to it."""
    if device != "cuda":
        yield
        return
    if need > _SMALL:
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if need > total * _MOST_OF_THE_GPU:
        raise TooLarge("too large for this GPU")
    if need > max(free - _LEFT_FREE, _SMALL):
        raise MemoryError
    fair = need * 3 // 2 + _FOR_JUDGING + _SMALL
    allowed = torch.cuda.memory_reserved() + min(max(free - _LEFT_FREE, _SMALL), fair)
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total))
    if need > _SMALL:
        torch.empty(need, dtype=torch.uint8, device=device)  # PyTorch's allocator keeps the block.
    refusals = _refusals()
    try:
        yield
    except Exception as error:
        # An extension may replace the allocator's error with one of its own.
        if not (is_exhausted(error) or _refusals() > refusals):
            raise
        if torch.cuda.mem_get_info()[0] > fair:
            raise TooLarge("it takes far more memory than its inputs and results") from None
        raise MemoryError from None


def _refusals() -> int:
    """How often PyTorch's allocator has run out of memory."""
    return int(torch.cuda.memory_stats_as_nested_dict()["num_ooms"])


def release(device: str) -> bool:
    """False if the process goes on holding much, as when a library's workspace lies in a large block."""
    if device != "cuda":
        return True
    for step in (torch.cuda.empty_cache, gc.collect, torch.cuda.empty_cache):
        if torch.cuda.memory_reserved() > 2 * _SMALL:
            step()
    return bool(torch.cuda.memory_reserved() <= 2 * _SMALL)
