"""Count a kernel call once it has returned, if it ran on real tensors."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import events

_thread = threading.local()


def counted(function: Any, kernel: str, direction: str | Callable[[Any], str | None]) -> Any:
    """`direction` may be a function of the first argument, for methods that serve both."""

    @functools.wraps(function)
    def witnessed(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "inside", False):  # One entry point reached through another is one call.
            return function(*args, **kwargs)
        _thread.inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            _thread.inside = False
        if found := direction if isinstance(direction, str) else direction(args[0]):
            _record(kernel, found, list(_tensors((*args, *kwargs.values()))))
        return result

    return witnessed


def _tensors(values: tuple[Any, ...]) -> Iterator[Any]:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    for value in values:
        for item in value.values() if isinstance(value, dict) else (value,):  # cuDNN takes a dict of them.
            if isinstance(item, tensor):
                yield item


def _launched(tensors: list[Any]) -> bool:
    """Kernels return early for fake or empty input, having at most compiled."""
    if fakes := sys.modules.get("torch._subclasses.fake_tensor"):
        if sys.modules["torch._guards"].active_fake_mode() is not None:
            return False
        if any(tensor.is_meta or fakes.is_fake(tensor) for tensor in tensors):
            return False
    return not tensors or tensors[0].numel() > 0


@functools.cache
def _gpu(index: int) -> tuple[str, str]:
    properties = sys.modules["torch"].cuda.get_device_properties(index)
    return f"{properties.major}.{properties.minor}", str(properties.uuid)


def _device(tensors: list[Any]) -> tuple[str | None, str | None]:
    """A compute capability and a UUID, or "cpu"."""
    for tensor in tensors:
        if tensor.is_cuda:
            return _gpu(tensor.device.index)
    return "cpu" if tensors else None, None


def rank() -> tuple[int, int] | tuple[None, None]:
    """This process's rank and world size."""
    number, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if number.isdecimal() and size.isdecimal():
        return int(number), int(size)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None, None


def _record(kernel: str, direction: str, tensors: list[Any]) -> None:
    if not _launched(tensors):
        return
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    for phase in (" (setup)", " (call)", " (teardown)"):
        test = test.removesuffix(phase)
    device, gpu = _device(tensors)
    number, size = rank()
    events.write(
        "call", kernel=kernel, direction=direction, test=test, rank=number, world=size, device=device, gpu=gpu
    )
