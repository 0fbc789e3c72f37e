"""What a call's tensors say: whether a kernel can have run on them, and on which device."""

import functools
from collections.abc import Iterator
from typing import Any

NO_TENSOR, CPU = -2, -1

# Bound when torch is imported, and never looked up: a test may put a mock into sys.modules.
torch: Any = None


def device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """A CUDA device's index, CPU or NO_TENSOR. None for fake or empty input, which launches nothing."""
    if torch is None:
        return NO_TENSOR
    native = torch._C
    if (
        native._len_torch_dispatch_stack()
        and native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is not None
    ):
        return None
    if args and type(first := args[0]) is torch.Tensor and first.is_cuda and first.numel():  # Most calls.
        index: int = first.get_device()
        return index
    device = NO_TENSOR
    for tensor in _tensors(args, kwargs):
        fake = type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor)
        if fake or tensor.is_meta or (device == NO_TENSOR and tensor.numel() == 0):
            return None
        if tensor.is_cuda:
            return int(tensor.get_device())
        device = CPU
    return device


def dtype_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Of the first tensor that holds no integers."""
    if torch and args and type(args[0]) is torch.Tensor and (dtype := args[0].dtype).is_floating_point:
        return dtype
    for tensor in _tensors(args, kwargs) if torch else ():
        if tensor.dtype.is_floating_point:
            return tensor.dtype
    return None


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    tensor = torch.Tensor
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, tensor):
            yield value
        elif type(value) in (dict, list, tuple):  # cuDNN takes a dict of them.
            items = value.values() if type(value) is dict else value
            yield from (item for item in items if isinstance(item, tensor))


@functools.cache
def describe(device: int) -> dict[str, str | None]:
    if device < 0:
        return {"device": "cpu" if device == CPU else None, "gpu": None, "device_name": None}
    found = torch.cuda._get_device_properties(device)  # Beneath the function that tests mock.
    uuid = str(getattr(found, "uuid", device))
    return {"device": f"{found.major}.{found.minor}", "gpu": uuid, "device_name": found.name}


def is_compiling() -> bool:
    """True only while torch.compile traces this very function."""
    return torch is not None and hasattr(torch, "compiler") and torch.compiler.is_dynamo_compiling()
