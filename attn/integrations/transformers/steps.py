"""A step of generation, where each row has one query. It waits for the host, so this is the short way.

The decoding kernel takes the mask's row as it lies on the GPU: nothing is read, and no key is gathered.
The first layer's call is checked and planned, and the layers that are like it only launch it again.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import BACKENDS
from attn.backends.decoding.backend import Triton
from attn.execution.sinks import add_sinks_
from attn.integrations.transformers.keywords import LAYER, has_terms, kernel_options
from attn.selection import dispatch, switches
from attn.spec.call import Call, Extent, gpu_of
from attn.spec.lengths import may_read
from attn.spec.operands import Operands
from attn.spec.optional import check_optional
from attn.spec.options import Options, check_options

if TYPE_CHECKING:
    from attn.backends.decoding.launch import Launch
    from attn.integrations.transformers.mask import Mask


class Prepared(NamedTuple):
    plan: dispatch.Plan
    launch: Launch


def takes_masks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel may serve a model, as far as is known before its first layer."""
    return not torch.is_grad_enabled() and _takes_masks(device, dtype, switches.snapshot())


@functools.lru_cache(maxsize=64)
def _takes_masks(device: torch.device, dtype: torch.dtype, snapshot: switches.Snapshot) -> bool:
    call = Call(device, gpu_of(device), dtype, Extent.dense(1, 1, 2), 1, 1, 64, 64, 1.0)
    is_off = Triton.name in switches.Switches.parse(snapshot, BACKENDS).disabled
    return not (is_off or BACKENDS[Triton.name].refusals(call))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    dropout: float,
    scaling: float | None,
    keywords: dict[str, Any],
) -> Tensor | None:
    """Takes the layer's own arguments. None leaves the call to the long way."""
    device = query.device
    if torch.is_grad_enabled() or torch_private.is_any_autocast_enabled() or not may_read(device):
        return None
    if torch_private.is_transforming():
        return None
    if query.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return attend(query, key, value, mask, dropout, scaling, keywords)
    kind = (
        *(query.shape, query.stride(), query.dtype, device, torch_private.current_stream(device)),
        *(key.shape, key.stride(), key.dtype, key.device),
        *(value.shape, value.stride(), value.dtype, value.device),
        *(dropout, scaling, keywords.get("softcap")),
        *[name for name, given in keywords.items() if given is not None and given is not False],
    )
    prepared: Prepared | Literal[False] | None = mask.launches.get(kind, False)
    if prepared is False:
        prepared = mask.launches[kind] = _prepare(query, key, value, mask, dropout, scaling, keywords)
    if prepared is None:
        return None
    dispatch.announce(prepared.plan)
    if (result := prepared.launch.run(query, key, value)) is None:
        return None
    if (sinks := keywords.get("s_aux")) is None:
        return result[0]
    check_optional(Operands(result[0], key, value, sinks=sinks), Options())
    return add_sinks_(*result[:2], sinks)[0]


def _prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    dropout: float,
    scaling: float | None,
    keywords: dict[str, Any],
) -> Prepared | None:
    given = kernel_options(keywords, LAYER, dropout, scaling)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, _, keys = mask.sizes
    if q.shape[:-2] != (batch, 1) or k.shape[:-2] != (batch, keys) or v.dim() != 4 or has_terms(keywords):
        return None
    row = None if mask.real is None else mask.real.to(q.device).view(batch, 1, 1, keys)
    options = check_options(False, None, scaling, dropout, given["softcap"], None, given["deterministic"])
    plan = dispatch.plan_for(
        Operands(q, k, v, attn_mask=row), options, None, given["sinks"] is not None, None
    )
    if not isinstance(plan.backend, Triton) or plan.call.extent.is_empty:
        return None
    launch = plan.backend.prepare(q, k, v, plan.call, attn_mask=row)
    return None if launch is None else Prepared(plan, launch)
