"""Whether this process is one of several ranks."""

import functools
from collections.abc import Mapping
from os import environ, fsencode
from typing import Any

OUTER_WORLD_VARIABLE = "ATTN_QA_OUTER_WORLD"

# A miss in os.environ raises and catches, which would be the dearest step in counting a call.
_VARIABLES: dict[bytes, bytes] = environ._data  # type: ignore[attr-defined]
distributed: Any = None  # torch.distributed, once torch is imported.

Rank = tuple[int, int] | tuple[None, None]
_ALONE = None, None


def rank() -> Rank:
    """This process's rank and world size."""
    stated = _stated(_VARIABLES[b"RANK"], _VARIABLES.get(b"WORLD_SIZE")) if b"RANK" in _VARIABLES else _ALONE
    # A world of one may be a pod's, which the ranks that are spawned in it inherit.
    if stated[1] in (None, 1) and distributed and distributed.distributed_c10d._world.default_pg is not None:
        found = distributed.get_rank(), distributed.get_world_size()
        if all(type(each) is int for each in found):  # A test may have mocked them.
            return found
    return stated


@functools.lru_cache(maxsize=1)
def _stated(number: bytes, size: bytes | None) -> Rank:
    return (int(number), int(size)) if number.isdigit() and size and size.isdigit() else _ALONE


def stated_rank(variables: Mapping[str, str]) -> Rank:
    return _stated(fsencode(variables.get("RANK", "")), fsencode(variables.get("WORLD_SIZE", "")))


def tell_children(size: int | None) -> None:
    if size and not outer_world():
        environ[OUTER_WORLD_VARIABLE] = str(size)


def outer_world() -> int | None:
    """The size of the first world on the way from attn-qa to this process, which may be a launcher's."""
    size = environ.get(OUTER_WORLD_VARIABLE, "")
    return int(size) if size.isdecimal() else None
