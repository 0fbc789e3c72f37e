"""Keep the check and the user's program from seeing each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def obstacle(values: tuple[Any, ...]) -> str | None:
    """Why no check may run now, although a later call of this configuration may have one."""
    if torch.autograd.profiler._is_profiler_enabled:
        return "a profiler is recording"
    if torch._C._get_tracing_state():
        return "tracing"
    for x in values:
        if isinstance(x, Tensor) and (
            type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
            or torch._C._functorch.is_functorch_wrapped_tensor(x)
        ):
            return "a tensor subclass or transform"
    return None


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Autocast needs no switch: it leaves float64 alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch.no_grad())
        if torch.cuda.is_initialized() and (mode := torch.cuda.get_sync_debug_mode()):
            torch._C._cuda_set_sync_debug_mode(0)
            stack.callback(torch._C._cuda_set_sync_debug_mode, mode)
        yield
