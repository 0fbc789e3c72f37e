"""The attention function that each layer calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attn import torch_private
from attn.api import attention
from attn.backends import TRITON
from attn.execution.step import step_of
from attn.integrations.transformers import documents, explicit, shards
from attn.integrations.transformers.keywords import LAYER, PARALLEL, has_terms, kernel_options
from attn.integrations.transformers.layout import Layout, lay_out
from attn.integrations.transformers.mask import Mask, describe_mask
from attn.integrations.transformers.patterns import Pattern
from attn.integrations.transformers.reuse import Reused
from attn.integrations.transformers.settings import SETTINGS, refuse
from attn.spec.lengths import may_read
from attn.spec.operands import Operands
from attn.spec.optional import check_optional
from attn.spec.options import check_options


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, dim), and gives (batch, length, heads, dim) and no weights."""
    mask = attention_mask
    in_parallel = SETTINGS.cp is not None or keywords.get("cp") is not None or "whole_batch" in keywords
    if torch.compiler.is_compiling() and (in_parallel or _leaves_graph(mask)):
        return _attend_outside_graph(module, query, key, value, mask, dropout, scaling, **keywords)  # type: ignore[no-any-return]
    options = kernel_options(keywords, PARALLEL if in_parallel else LAYER, dropout, scaling)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    sizes = (q.shape[0], q.shape[1], k.shape[1])
    if isinstance(mask, Mask) and mask.sizes != sizes:
        mask = _resized(mask, sizes)
    elif mask is None:
        mask = _implied_mask(module, sizes, q.device, keywords)
    if in_parallel:
        out = shards.attend(module, q, k, v, mask, keywords, options)
    elif isinstance(mask, Mask):
        out = _attend_as_described(module, q, k, v, mask, keywords, options)
    else:
        if not isinstance(mask, Tensor) or not (mask.is_floating_point() or mask.dim() == 4):
            found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask)
            refuse(f"a layer's mask that is neither 4D nor additive, got {found}")
        out = explicit.attend(
            q, k, v, explicit.with_terms(mask, module, keywords, q.shape[2], sizes[2]), options
        )
    return out.contiguous(), None


_attend_outside_graph = torch.compiler.disable(attend)


def _leaves_graph(mask: object) -> bool:
    """Inside a graph, padding and documents need a matrix, which is slow and large in training."""
    if not isinstance(mask, Mask) or mask.sizes[1] == 1:
        return False
    return (mask.outside_graph or torch.is_grad_enabled()) and torch_private.may_break_graph()


def _attend_as_described(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    keywords: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    needs_matrix = mask.additive is not None or has_terms(keywords)
    given = keywords.get("position_ids"), keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if may_read(q.device):
        if mask.sizes[1] == 1 and not needs_matrix:
            if (out := _on_decoding_kernel(q, k, v, mask, options)) is not None:
                return out
            if mask.real is not None and mask.host_real is None:
                mask.host_real = mask.real.cpu()  # it was left unread for that kernel
        read = () if mask.sizes[1] == 1 else given  # one query has no documents
        kept: Reused[tuple[Tensor | None, Layout | None]] | None = mask.plans.get(q.device)
        if kept is None or not kept.serves(module, read):
            found = _find_documents(mask, *given, on_host=True)
            kept = mask.plans[q.device] = Reused(module, read, (found, lay_out(mask, found, q.device)))
        found, layout = kept.result
        if layout is not None and not needs_matrix:
            return layout.attend(q, k, v, options)
    else:
        found = _find_documents(mask, *given, on_host=False)
        if found is None and not needs_matrix and (arguments := _in_graph(mask)) is not None:
            return attention(q, k, v, **arguments, **options)  # type: ignore[no-any-return]
    matrix = explicit.matrix_of(mask, found, q.device)
    return explicit.attend(
        q, k, v, explicit.with_terms(matrix, module, keywords, q.shape[2], k.shape[1]), options
    )


def _on_decoding_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Mask, given: dict[str, Any]) -> Tensor | None:
    """It takes the mask's row as it lies on the GPU: nothing is read, and no key is gathered."""
    is_plain = not (torch_private.is_any_autocast_enabled() or torch_private.is_transforming())
    if torch.is_grad_enabled() or not is_plain or not q.dim() == k.dim() == v.dim() == 4:
        return None
    if mask.real is not None and q.device not in mask.rows:
        mask.rows[q.device] = mask.real.to(q.device)[:, None, None]
    scale, dropout_p, sinks = given["softmax_scale"], given["dropout_p"], given["sinks"]
    options = check_options(False, None, scale, dropout_p, given["softcap"], None, given["deterministic"])
    if sinks is not None:
        check_optional(Operands(q, k, v, sinks=sinks), options)
    operands = Operands(q, k, v, None, None, sinks, None, mask.rows.get(q.device))
    layer = step_of(operands, None).layer(operands, options, None, False, None)
    return layer.run(operands, False)[0] if layer.plan.backend is TRITON else None


def _in_graph(mask: Mask) -> dict[str, Any] | None:
    """The mask as arguments of a fused kernel, if that takes no look at its values."""
    (_, queries, keys), pattern = mask.sizes, mask.pattern
    if mask.used is not None:
        return {"seqlens_kv": mask.used}
    if pattern is None or mask.real is not None or not pattern.is_window():
        return None
    is_aligned = not isinstance(mask.shift, Tensor) and mask.shift + queries == keys
    return {"window_size": (pattern.left, pattern.right)} if is_aligned or mask.hides_nothing else None


def _find_documents(
    mask: Mask, positions: Tensor | None, cu_q: Tensor | None, cu_kv: Tensor | None, on_host: bool
) -> Tensor | None:
    """Transformers itself looks for them only under a causal mask, with no cache and no padding."""
    (batch, queries, keys), pattern, shift = mask.sizes, mask.pattern, mask.shift
    if queries == 1 or (cu_q is None and positions is None):
        return None
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        refuse("position ids under torch.jit.trace, which would keep this batch's", "Use torch.export")
    is_cross = pattern is not None and pattern.right is None and queries != keys and not _has_cache(shift)
    if on_host:
        shift = int(shift)
    if cu_q is not None:
        if is_cross:
            refuse(f"cu_seq_lens_q in cross attention of {queries} queries over {keys} keys")
        if on_host:
            cu_q, cu_kv = cu_q.cpu(), None if cu_kv is None else cu_kv.cpu()
        found: Tensor | None = documents.from_offsets(cu_q, cu_kv, batch, queries)
    else:
        assert positions is not None
        is_by_token = documents.is_by_token(positions, batch, queries)
        if is_cross or not is_by_token or (pattern is not None and pattern.documents is not None):
            return None
        real = mask.host_real if on_host and mask.host_real is not None else mask.real
        positions = positions.cpu() if on_host else positions
        if real is not None:
            columns = (torch.arange(queries, device=real.device) + shift).clamp(0, keys - 1)
            real = real[:, columns].to(positions.device)
        found = documents.from_positions(positions, real)
    if found is not None:
        documents.check_no_cache(found, shift)
    return found


def _has_cache(shift: int | Tensor) -> bool:
    return isinstance(shift, Tensor) or shift != 0


def _resized(mask: Mask, sizes: tuple[int, int, int]) -> Mask | Tensor:
    """For a model that makes its mask for other sizes, and counts on broadcasting."""
    is_unread = mask.sizes[1] == 1 and mask.host_real is None and may_read(mask.device)
    if is_unread and mask.real is not None and mask.real.all():
        mask.real = None
    if mask.hides_nothing and mask.additive is None:  # where `eager` has no mask
        return Mask(sizes, mask.pattern, mask.device, mask.dtype)
    if any(own not in (1, size) for own, size in zip(mask.sizes, sizes, strict=True)):
        refuse(f"a mask made for (batch, queries, keys) = {mask.sizes} on attention over {sizes}")
    return mask.matrix()


def _implied_mask(
    module: torch.nn.Module, sizes: tuple[int, int, int], device: torch.device, keywords: dict[str, Any]
) -> Mask | Tensor:
    """For a layer whose model makes no mask, such as a vision tower's. It is causal only if it says so."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if causal is None and type(module).__module__ not in SETTINGS.eager_only:
        causal = getattr(module, "is_causal", False)
    batch, queries, keys = sizes
    if not causal and (window is None or queries != keys):
        return Mask(sizes, Pattern(), device, torch.float32)
    if queries != 1 and queries != keys:
        refuse(f"a causal mask of {queries} queries over {keys} keys, with nothing to align them")
    from transformers.masking_utils import (
        causal_mask_function,
        sliding_window_bidirectional_mask_function,
        sliding_window_causal_mask_function,
    )

    function = causal_mask_function
    if window is not None and causal:
        function = sliding_window_causal_mask_function(window)
    elif window is not None:
        function = sliding_window_bidirectional_mask_function(window - 1)
    request = {"batch_size": batch, "q_length": queries, "kv_length": keys, "q_offset": keys - queries}
    return describe_mask(attention_mask=None, **request, mask_function=function, device=device)
