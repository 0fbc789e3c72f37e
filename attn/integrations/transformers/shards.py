"""Context parallelism: cut a batch into shards, and attend over the whole of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from attn.api import attention
from attn.integrations.transformers import documents
from attn.integrations.transformers.mask import Mask
from attn.integrations.transformers.settings import SETTINGS, refuse
from attn.spec.lengths import Packing

if TYPE_CHECKING:
    from attn.parallel import ContextParallel

_IGNORED = -100
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
_OTHERS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "num_items_in_batch")
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_HOW = "Call register(cp=cp), and give the model what shard_batch returns"


class WholeBatch:
    """Goes to each layer beside a shard. No tuple or dataclass, which FSDP would take apart."""

    def __init__(self, packing: Packing, tokens: int) -> None:
        self.packing, self.tokens = packing, tokens


def shard_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's share of a batch that every rank holds, as the keywords of a causal language model.

    Rows may be padded, packed or both. Their real tokens become one row. Labels are shifted within each
    document first, and the model's loss is this rank's part of the mean over the whole batch.
    """
    cp = SETTINGS.cp
    if cp is None:
        raise RuntimeError("shard_batch needs register(cp=cp) first")
    given = {name: value for name, value in batch.items() if value is not None}
    _check_batch(given)
    ids, real, positions = (given.get(name) for name in _BY_TOKEN[:3])
    assert ids is not None
    real = torch.ones_like(ids, dtype=torch.bool, device="cpu") if real is None else real.bool().cpu()
    numbers = None
    if "cu_seq_lens_q" in given:
        cu_q = given["cu_seq_lens_q"].cpu()
        numbers = documents.from_offsets(cu_q, given.get("cu_seq_lens_k", cu_q).cpu(), *ids.shape)
    elif positions is not None:
        numbers = documents.from_positions(positions.cpu(), real)
    lengths = documents.lengths_of(torch.zeros_like(real).long() if numbers is None else numbers, real)
    if not len(lengths):
        raise ValueError("the batch has no real token")
    packing, ends = Packing(seqlens_q=lengths, device=ids.device), lengths.cumsum(0)
    kept = real.flatten().nonzero()[:, 0].to(ids.device)

    def tokens_of(x: Tensor) -> Tensor:
        return x.to(ids.device).expand_as(ids).flatten()[kept]

    def shard(x: Tensor, fill: int) -> Tensor:
        own = cp.shard(x, packing, fill=fill)
        return (own if len(own) else own.new_full((1,), fill))[None]  # a model cannot run on no token

    if positions is None:
        counted = torch.arange(len(kept), device="cpu") - (ends - lengths).repeat_interleave(lengths)
        positions = counted.to(ids.device)
    else:
        positions = tokens_of(positions)
    own = cp.shard(tokens_of(ids), packing)
    result: dict[str, Any] = {"input_ids": (own if len(own) else own.new_zeros(1))[None]}
    result |= {
        "position_ids": shard(positions, 0),
        "use_cache": False,
        "whole_batch": WholeBatch(packing, len(own)),
    }
    if "shift_labels" in given:
        targets = tokens_of(given["shift_labels"])
    elif "labels" in given:
        targets = tokens_of(given["labels"]).roll(-1).index_fill(0, (ends - 1).to(ids.device), _IGNORED)
    else:
        return result
    count, targets = given.get("num_items_in_batch", (targets != _IGNORED).sum()), shard(targets, _IGNORED)
    # A model computes a loss only if it has labels, and then prefers shift_labels.
    return result | {"labels": targets, "shift_labels": targets, "num_items_in_batch": count}


def _check_batch(given: dict[str, Any]) -> None:
    if unknown := [name for name in given if name not in (*_BY_TOKEN, *_OTHERS)]:
        raise ValueError(f"shard_batch cannot shard {', '.join(unknown)}; it takes {', '.join(_BY_TOKEN)}")
    ids = given.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        raise ValueError("shard_batch needs input_ids, a tensor of (batch, length)")
    for name in _BY_TOKEN:
        x = given.get(name, ids)
        shapes = (ids.shape, (1, ids.shape[1])) if name == "position_ids" else (ids.shape,)
        if not isinstance(x, Tensor) or x.shape not in shapes:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{name} must be a tensor shaped like input_ids, {tuple(ids.shape)}, got {found}"
            )


def attend(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor,
    keywords: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    cp, whole = SETTINGS.cp, keywords.get("whole_batch")
    if cp is None or keywords.get("cp") not in (None, cp):
        _refuse("a cp other than the one that was registered")
    # What the mask says of documents was read from the shard's position ids, which jump between chunks.
    if not isinstance(mask, Mask) or mask.pattern is None or mask.pattern.chunks is not None:
        _refuse("a mask that is neither causal, full nor a sliding window")
    if mask.real is not None or keywords.get("cu_seq_lens_q") is not None:
        _refuse("a shard's own attention_mask or cu_seq_lens_q")
    if q.shape[1] != k.shape[1]:
        _refuse("a filled cache or cross attention")
    if q.device not in mask.plans:
        _check_model(module, keywords.get("position_ids"))
        _check_rotary_scaling(cp, getattr(module, "config", None), keywords["position_ids"])
        if whole is None:
            _check_dense_shard(cp, keywords["position_ids"])
        mask.plans[q.device] = None
    options = options | {"window_size": mask.pattern[:2], "cp": cp}
    if whole is None:
        return attention(q, k, v, **options)  # type: ignore[no-any-return]
    if q.shape[:2] != (1, max(whole.tokens, 1)):
        _refuse(f"a layer with (batch, queries) = {tuple(q.shape[:2])} on a shard of {whole.tokens} tokens")
    own = (x.squeeze(0)[: whole.tokens] for x in (q, k, v))
    out: Tensor = attention(*own, qkv_format="thd", packing=whole.packing, **options)
    return (out if whole.tokens else torch.nn.functional.pad(out, (0, 0, 0, 0, 0, 1)))[None]


def _check_model(module: torch.nn.Module, positions: Tensor | None) -> None:
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := sorted(set(kinds) - _LAYER_TYPES):
        refuse(f"context parallelism over {', '.join(others)} layers", "Each would see only its own shard")
    if positions is None:
        refuse("context parallelism in a layer that gets no position_ids", "Its model may ignore them")


def _check_rotary_scaling(cp: ContextParallel, config: Any, positions: Tensor) -> None:
    """Two kinds follow the longest position that the model sees, and each rank's sees only its shard."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in by_layer or [parameters]:
        if (kind := rope.get("rope_type")) not in ("dynamic", "longrope"):
            continue
        lengths = cp.unshard(positions.max().expand(1, 2)).flatten() + 1
        if kind == "dynamic":
            scalings = lengths.clamp(min=config.max_position_embeddings)
        else:
            scalings = lengths > rope["original_max_position_embeddings"]
        if (scalings != scalings[0]).any():
            what = f"{kind} rotary scaling under context parallelism at these lengths"
            refuse(what, "The ranks would scale differently, so use a fixed scaling")


def _check_dense_shard(cp: ContextParallel, positions: Tensor) -> None:
    """Without the whole batch's lengths, only rows of one document each can be told from a mistake."""
    whole = cp.unshard(positions)
    if whole.dim() != 2 or not bool((whole.diff() == 1).all()):
        _refuse("position ids that are not shards of one document a row")


def _refuse(what: str) -> NoReturn:
    refuse(f"{what} under context parallelism", _HOW)
