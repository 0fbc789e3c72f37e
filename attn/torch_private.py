"""Every private name of PyTorch that attn uses, so that a new release is checked in one place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_aten = torch.ops.aten
# The public function hides the LSE, and has no backward that takes one.
flash_forward = _aten._flash_attention_forward.default
flash_backward = _aten._flash_attention_backward.default
efficient_forward = _aten._efficient_attention_forward.default
efficient_backward = _aten._efficient_attention_backward.default
cpu_flash_forward = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cudnn_forward = torch._scaled_dot_product_cudnn_attention
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_async = torch._assert_async


def current_device() -> int:
    """Once CUDA has started. The public function looks whether it has."""
    return torch._C._cuda_getDevice()


def current_stream(device: torch.device) -> int:
    """As a number: making a torch.cuda.Stream takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def cudnn_version() -> tuple[int, int, int]:
    """torch.backends.cudnn.version() would start CUDA to look at each GPU."""
    return torch._C._cudnn.getRuntimeVersion()


def beneath_custom_op(function: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(function, "_init_fn", function)


def start_coalescing(group: Any, device: torch.device) -> bool:
    """Have a process group start its next sends and receives together. Returns whether it can."""
    if (
        type(group) is not torch.distributed.ProcessGroup
        or not group._get_backend(device).supports_coalescing
    ):
        return False
    group._start_coalescing(device)
    return True


def end_coalescing(group: Any, device: torch.device) -> Any:
    """Starts them, and returns one `Work` for all."""
    return group._end_coalescing(device)


def beneath_dispatcher(group: Any, device: torch.device) -> Any:
    """What a process group passes its sends and receives on to. It takes no subclass of Tensor."""
    return group._get_backend(device) if type(group) is torch.distributed.ProcessGroup else group


def version(x: torch.Tensor) -> int | None:
    """Rises with each write that autograd sees. A tensor made under inference_mode has none."""
    return None if x.is_inference() else x._version


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether forward-mode AD or a transform of torch.func is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_transformed(x: torch.Tensor) -> bool:
    """A transform wraps whatever is computed under it, so no tensor is out of its reach."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).tangent is not None


def may_break_graph() -> bool:
    """While compiling: whether the caller allows a graph break, as fullgraph=True and export do not."""
    if torch.compiler.is_exporting():
        return False
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


# torch.compiler.assume_constant_result, which would import the compiler.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]
