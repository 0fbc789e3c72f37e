"""Check lengths that stay on the GPU, once for as long as their tensors are unchanged.

The kernel gets the live tensors and the caller's bounds, so nothing that is remembered here reaches it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn import torch_private
from attn.spec.lengths import Packing, RawLengths, may_read


def begin_check(raw: RawLengths, q: Tensor, k: Tensor) -> Callable[[], None] | None:
    """Start bringing `raw` to the host. What is returned waits for that alone, and raises if it is wrong.

    None if there is nothing to check, or no way to.
    """
    if not may_read(q.device):
        return None
    rows = q.shape[:-2], k.shape[:-2]
    versions = tuple(torch_private.version(x) for x in raw if isinstance(x, Tensor))
    passed = [] if None in versions else _passed(raw, versions, rows)
    if passed:
        return None
    tensors = {id(x): x for x in raw if isinstance(x, Tensor)}
    copies = {key: x.to("cpu", non_blocking=True) for key, x in tensors.items()}
    arrived = torch.cuda.current_stream(q.device).record_event()

    def finish() -> None:
        arrived.synchronize()
        on_host: dict[str, Any] = {name: copies.get(id(x), x) for name, x in raw.given.items()}
        Packing(**on_host, device="cpu").check_rows(*rows)
        passed.append(True)

    return finish


@functools.lru_cache(maxsize=16)  # It keeps the tensors alive, so no other can take their identity.
def _passed(*key: object) -> list[bool]:
    return []
