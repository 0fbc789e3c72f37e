"""Let a causal mask know its documents even with a cache or padding, when Transformers does not look.

Some models give their position ids to the mask alone, and never to attention.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from attn import torch_private
from attn.integrations.transformers import documents
from attn.integrations.transformers.settings import NAME, SETTINGS
from attn.spec.lengths import may_read


def watch(masking_utils: Any) -> None:
    prepare = masking_utils._preprocess_mask_arguments
    if getattr(prepare, "watched_by_attn", False):
        return
    names = tuple(inspect.signature(prepare).parameters)

    @functools.wraps(prepare)
    def watched(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        if given["config"]._attn_implementation != NAME or SETTINGS.cp is not None:
            return prepared
        is_ready, real, packed, queries, keys, *rest = prepared
        positions, embeddings = given.get("position_ids"), given["inputs_embeds"]
        if is_ready or packed is not None or queries == 1 or queries != keys:
            return prepared
        shape = (embeddings.shape[0], queries)
        if not documents.is_by_token(positions, *shape) or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return prepared
        if real is not None and (not isinstance(real, Tensor) or real.shape != shape):
            return prepared
        assert positions is not None
        outside = torch.compiler.is_compiling() and torch_private.may_break_graph()
        found = (_find_outside_graph if outside else _find)(positions, real, embeddings.device)
        packed = None if found is None else found.expand(shape)
        return (is_ready, real, packed, queries, keys, *rest)

    watched.watched_by_attn = True  # type: ignore[attr-defined]
    masking_utils._preprocess_mask_arguments = watched


def _find(positions: Tensor, real: Tensor | None, device: torch.device) -> Tensor | None:
    where = "cpu" if may_read(device) else device
    try:
        found = documents.from_positions(positions.to(where), None if real is None else real.to(where))
    except NotImplementedError:  # left to the layers, which may be given cu_seq_lens_q
        return None
    return None if found is None else found.to(device)


_find_outside_graph = torch.compiler.disable(_find)
