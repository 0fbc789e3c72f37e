"""A step of generation, where each row has one query.

The decoding kernel takes the mask's row as it lies on the GPU: nothing is read, and no key is gathered.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import BACKENDS, TRITON
from attn.execution.step import step_of
from attn.selection import switches
from attn.spec.call import Call, Extent, gpu_of
from attn.spec.lengths import may_read
from attn.spec.operands import Operands
from attn.spec.optional import check_optional
from attn.spec.options import check_options

if TYPE_CHECKING:
    from attn.integrations.transformers.mask import Mask


def takes_masks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel may serve a model, as far as is known before its first layer."""
    if (
        torch.is_grad_enabled()
        or TRITON.name in switches.Switches.parse(switches.snapshot(), BACKENDS).disabled
    ):
        return False
    return not TRITON.refusals(Call(device, gpu_of(device), dtype, Extent.dense(1, 1, 2), 1, 1, 64, 64, 1.0))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, given: dict[str, Any]) -> Tensor | None:
    """None unless the decoding kernel serves it."""
    device = q.device
    if torch.is_grad_enabled() or not may_read(device) or not q.dim() == k.dim() == v.dim() == 4:
        return None
    if torch_private.is_any_autocast_enabled() or torch_private.is_transforming():
        return None
    if mask.real is not None and device not in mask.rows:
        mask.rows[device] = mask.real.to(device)[:, None, None]
    scale, dropout_p, sinks = given["softmax_scale"], given["dropout_p"], given["sinks"]
    options = check_options(False, None, scale, dropout_p, given["softcap"], None, given["deterministic"])
    if sinks is not None:
        check_optional(Operands(q, k, v, sinks=sinks), options)
    operands = Operands(q, k, v, None, None, sinks, None, mask.rows.get(device))
    layer = step_of(operands, None).layer(operands, options, None, False, None)
    return layer.run(operands, False)[0] if layer.plan.backend is TRITON else None
