"""PyTorch's own attention, for an environment with no FlashAttention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..lazy import torch
from .kernel import Kernel, NotServed

if TYPE_CHECKING:
    from torch import Tensor

    from .inputs import Inputs

_CHOICES = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}  # As SDPBackend numbers them.


def bind(inputs: Inputs) -> Kernel:
    call = inputs.call
    for feature, used in (("softcap", call.softcap), ("sinks", call.sinks), ("paged cache", call.page_size)):
        if used:
            raise NotServed(f"PyTorch has no {feature}")
    if inputs.layout == "dense" and (_is_causal(inputs, 0) is not None or not _suits_flash(inputs)):
        return _sdpa(inputs, 0, inputs.q, inputs.k, inputs.v)
    return _bundled_flash(inputs) if _suits_flash(inputs) else _one_by_one(inputs)


def _is_causal(inputs: Inputs, sequence: int) -> bool | None:
    """None if `is_causal` cannot say the mask."""
    call, queries, keys = inputs.call, inputs.queries[sequence], inputs.keys[sequence]
    if call.alibi or call.chunk or (call.left is not None and call.left < max(queries, keys) - 1):
        return None
    if call.right is None or (call.right >= queries - 1 and not call.top_left):
        return False
    return True if call.right == 0 and (call.top_left or queries == keys) and not call.bias else None


def _sdpa(inputs: Inputs, sequence: int, q: Tensor, k: Tensor, v: Tensor) -> Kernel:
    call, causal, mask = inputs.call, _is_causal(inputs, sequence), inputs.bias
    if causal is None:
        rows = torch.arange(inputs.queries[sequence], device=inputs.device)
        by_position = inputs.position_bias(sequence, rows).to(inputs.dtype)[None]
        mask = by_position if mask is None else mask + by_position
    options = {"attn_mask": mask, "dropout_p": call.dropout, "is_causal": bool(causal), "scale": call.scale}
    if call.heads != call.kv_heads:
        options["enable_gqa"] = True
    qkv = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    name = _CHOICES.get(torch._fused_sdp_choice(*qkv, **options), "another")
    attend = torch.nn.functional.scaled_dot_product_attention
    return Kernel(name, lambda: attend(*qkv, **options).transpose(1, 2))


def _suits_flash(inputs: Inputs) -> bool:
    call = inputs.call
    if inputs.device.type != "cuda" or call.alibi or call.chunk or call.bias or call.top_left:
        return False
    return inputs.q.element_size() == 2 and call.dim == call.value_dim <= 256 and not call.dim % 8


def _bundled_flash(inputs: Inputs) -> Kernel:
    """The differentiable operator beneath `torch.nn.attention.varlen`. It also takes windows and caches."""
    call, q, k, v = inputs.call, inputs.q, inputs.k, inputs.v
    offsets_q, offsets_k, longest_k = inputs.offsets_q, inputs.offsets_k, max(inputs.keys)
    options: dict[str, Any] = {"scale": call.scale}
    if call.left is not None or call.right:
        options["window_size_left"] = -1 if call.left is None else call.left
        options["window_size_right"] = -1 if call.right is None else call.right
    if inputs.layout == "cache":
        q, k, v, longest_k = q.flatten(0, -3), k.flatten(0, 1), v.flatten(0, 1), call.cache_length
        offsets_q, offsets_k = inputs.offsets(inputs.queries), inputs.offsets([longest_k] * call.batch)
        options["seqused_k"] = inputs.used_k
    arguments = (q, k, v, offsets_q, offsets_k, max(inputs.queries), longest_k, call.dropout, call.right == 0)
    operator = torch.ops.aten._flash_attention_forward.default
    return Kernel("flash", lambda: operator(*arguments, False, **options)[0].reshape(inputs.q.shape))


def _one_by_one(inputs: Inputs) -> Kernel:
    """Where no kernel takes lengths, as on a CPU."""
    queries = inputs.q.flatten(0, -3).split(inputs.queries)
    if inputs.layout == "packed":
        keys, values = (list(x.split(inputs.keys)) for x in (inputs.k, inputs.v))
    else:
        keys, values = ([x[i, :length] for i, length in enumerate(inputs.keys)] for x in (inputs.k, inputs.v))
    kernels = [
        _sdpa(inputs, sequence, q[None], k[None], v[None])
        for sequence, (q, k, v) in enumerate(zip(queries, keys, values, strict=True))
        if len(q)
    ]
    shape = (*inputs.q.shape[:-1], inputs.call.value_dim)
    return Kernel(kernels[0].name, lambda: torch.cat([each.forward()[0] for each in kernels]).view(shape))
