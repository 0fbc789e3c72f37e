"""Whether this process is one of several ranks."""

from os import environ
from typing import Any

distributed: Any = None  # torch.distributed, once torch is imported.


def rank() -> tuple[int, int] | tuple[None, None]:
    """This process's rank and world size."""
    number = environ.get("RANK", "")
    if number.isdecimal() and (size := environ.get("WORLD_SIZE", "")).isdecimal():
        return int(number), int(size)
    if distributed and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
        if all(type(each) is int for each in found):  # A test may have mocked them.
            return found
    return None, None
