"""Ask PyTorch why `scaled_dot_product_attention` took none of its fused kernels."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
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
        _warnings_caught() as caught,
        torch._C._DisableTorchDispatch(),
        contextlib.suppress(RuntimeError),  # As when no kernel is left. The warnings have come by then.
    ):
        if call["query"].is_cuda:
            _ask_each_gpu_kernel(values, call["enable_gqa"])
        elif threading.active_count() == 1:
            _choose_without_math(values, call["enable_gqa"])
    texts = (each.partition(" (Triggered internally")[0].strip() for each in caught)
    return list(dict.fromkeys(text for text in texts if not text.endswith("because:")))


@contextlib.contextmanager
def _warnings_caught() -> Iterator[list[str]]:
    """Not by `catch_warnings`, after which the job's once-only warnings would all be shown again."""
    module: Any = warnings
    caught: list[str] = []
    always, show = ("always", None, Warning, None, 0), module.showwarning
    module.filters.insert(0, always)
    module.showwarning = lambda message, *args, **kwargs: caught.append(str(message))
    try:
        yield caught
    finally:
        module.showwarning = show
        module.filters.remove(always)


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
