"""Whether this process is one of several ranks."""

from collections.abc import Mapping
from os import environ
from typing import Any

OUTER_WORLD_VARIABLE = "ATTN_QA_OUTER_WORLD"

# A miss in os.environ raises and catches, which would be the dearest step in counting a call.
_VARIABLES: dict[bytes, bytes] = environ._data  # type: ignore[attr-defined]
distributed: Any = None  # torch.distributed, once torch is imported.


def rank() -> tuple[int, int] | tuple[None, None]:
    """This process's rank and world size."""
    stated = stated_rank(environ) if b"RANK" in _VARIABLES else (None, None)
    # A world of one may be a pod's, which the ranks that are spawned in it inherit.
    if stated[1] in (None, 1) and distributed and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
        if all(type(each) is int for each in found):  # A test may have mocked them.
            return found
    return stated


def stated_rank(variables: Mapping[str, str]) -> tuple[int, int] | tuple[None, None]:
    number = variables.get("RANK", "")
    if number.isdecimal() and (size := variables.get("WORLD_SIZE", "")).isdecimal():
        return int(number), int(size)
    return None, None


def tell_children(size: int | None) -> None:
    if size and not outer_world():
        environ[OUTER_WORLD_VARIABLE] = str(size)


def outer_world() -> int | None:
    """The size of the first world on the way from attn-qa to this process, which may be a launcher's."""
    size = environ.get(OUTER_WORLD_VARIABLE, "")
    return int(size) if size.isdecimal() else None
