"""Ask PyTorch why `scaled_dot_product_attention` took none of its fused kernels."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any

from ..lazy import torch
from .arguments import by_name

_KERNELS = ("flash", "efficient", "cudnn")


def reasons(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """From the arguments of the math operator. PyTorch gives its reasons only as warnings."""
    call = by_name(
        torch.ops.aten._scaled_dot_product_attention_math.default, args, kwargs, with_defaults=True
    )
    values = [call[name] for name in ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")]
    with (
        warnings.catch_warnings(record=True) as caught,
        torch._C._DisableTorchDispatch(),
        contextlib.suppress(RuntimeError),  # As when no kernel is left. The warnings have come by then.
    ):
        warnings.simplefilter("always")
        if call["query"].is_cuda:
            _ask_each_gpu_kernel(values, call["enable_gqa"])
        elif threading.active_count() == 1:
            _choose_without_math(values, call["enable_gqa"])
    texts = (str(each.message).partition(" (Triggered internally")[0].strip() for each in caught)
    return list(dict.fromkeys(text for text in texts if not text.endswith("because:")))


def _ask_each_gpu_kernel(values: list[Any], enable_gqa: bool) -> None:
    backend: Any = torch.backends.cuda

    def ask(unused: float) -> float:
        for kernel in _KERNELS:
            getattr(backend, f"can_use_{kernel}_attention")(backend.SDPAParams(*values, enable_gqa), True)
        return unused

    # Those functions leave their warnings to the torch call around them, which would be the user's.
    torch.zeros(1, device="cpu").apply_(ask)


def _choose_without_math(values: list[Any], enable_gqa: bool) -> None:
    """For a CPU it explains itself only if no kernel is left. The switch is shared by all threads."""
    enabled = torch._C._get_math_sdp_enabled()
    torch._C._set_sdp_use_math(False)
    try:
        torch._fused_sdp_choice(*values, enable_gqa=enable_gqa)
    finally:
        torch._C._set_sdp_use_math(enabled)
