"""How exactly PyTorch's own matrix products multiply."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

_TF32_STEP = 2.0**-10


def operand_error(q: Tensor) -> float:
    """The relative error of an operand. They are float32, unless the user has asked PyTorch for less."""
    if q.dtype == torch.float64:
        return 0.0
    steps = [0.0]
    if torch.is_autocast_enabled(q.device.type):
        steps.append(torch.finfo(torch.get_autocast_dtype(q.device.type)).eps)
    if torch._C._get_math_sdp_allow_fp16_bf16_reduction():
        steps.append(torch.finfo(q.dtype).eps)
    return max(*steps, float32_error(q))


def float32_error(q: Tensor) -> float:
    """The same for float32 operands on the device of `q`, without autocast."""
    matmul = getattr(torch.backends.cuda if q.is_cuda else torch.backends.mkldnn, "matmul", None)
    precision = getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    if precision in ("tf32", "high"):
        return _TF32_STEP
    return float(torch.finfo(torch.bfloat16).eps) if precision in ("bf16", "medium") else 0.0
