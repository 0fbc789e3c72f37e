"""Keep the check and the user's program from seeing each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from .. import graphs

_PLAIN = frozenset((Tensor, type(None), bool, int, float))


def is_capturing() -> bool:
    """Also where another thread is: to wait or to allocate would spoil its capture."""
    return bool(
        graphs.capturing or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def obstacle(values: tuple[Any, ...]) -> str | None:
    """Why no check may run now, although a later call of this configuration may have one."""
    if profiler._is_profiler_enabled:
        return "a profiler is recording"
    if torch._C._get_tracing_state():
        return "tracing"
    if _PLAIN.issuperset(map(type, values)) and not torch._C._are_functorch_transforms_active():
        return None
    for x in values:
        if isinstance(x, Tensor) and (
            type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
            or torch._C._functorch.is_functorch_wrapped_tensor(x)
        ):
            return "a tensor subclass or transform"
    return None


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    switch: contextlib.AbstractContextManager[Any] = torch._C._DisableAutocast()
    return switch


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Autocast stays as it is, since a call's meaning can depend on it."""
    sync_debug_mode = torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        try:
            if sync_debug_mode:
                torch._C._cuda_set_sync_debug_mode(0)
            yield
        finally:
            if sync_debug_mode:
                torch._C._cuda_set_sync_debug_mode(sync_debug_mode)
