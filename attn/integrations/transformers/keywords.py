"""A model hands its attention whatever keywords it was called with. Those that we don't know are refused."""

from __future__ import annotations

from typing import Any

from attn.integrations.transformers.settings import SETTINGS, refuse

_OPTIONS = frozenset({"softcap", "s_aux", "deterministic"})
# The mask holds the same, or, in continuous batching, the offsets do.
_RESTATED = frozenset({"is_causal", "sliding_window", "position_ids", "max_length_q", "max_length_k"})
_OFFSETS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k"})
_FOR_OTHER_LAYERS = frozenset(
    """
    use_cache cache_position past_key_values layer_idx seq_idx position_embeddings
    input_ids inputs_embeds token_type_ids mm_token_type_ids encoder_hidden_states encoder_attention_mask
    labels shift_labels num_items_in_batch ignore_index logits_to_keep skip_logits use_token_scaling
    seq_lengths interpolate_pos_encoding grid_thw
    """.split()  # noqa: SIM905
)
# What to return, and the inputs of a model's other towers.
_PREFIXES = ("output_", "return_", "pixel_", "image_", "video_", "vision_", "audio_", "input_features")
_COMMON = _OPTIONS | _RESTATED | _OFFSETS | _FOR_OTHER_LAYERS

LAYER = _COMMON | {"position_bias", "indices", "block_indices"}
PARALLEL = _COMMON | {"cp", "whole_batch"}
PAGED = _COMMON | {"cache", "read_index", "write_index", "max_seqlen_q", "max_seqlen_k"}
PAGED |= {"logits_indices", "logits_processor_args"}


def kernel_options(
    keywords: dict[str, Any], known: frozenset[str], dropout: float, scaling: float | None
) -> dict[str, Any]:
    """The arguments of `attention` that do not depend on the mask."""
    for name, value in keywords.items():
        if name in known or value is None or value is False or name.startswith(_PREFIXES):
            continue
        if name not in SETTINGS.ignored:
            where = " under context parallelism" if "cp" in known else ""
            advice = f"If it has no bearing on attention, call register(ignore=[{name!r}])"
            refuse(f"the keyword {name}{where}", advice)
    return {
        "softmax_scale": scaling,
        "dropout_p": dropout,
        "softcap": keywords.get("softcap"),
        "sinks": keywords.get("s_aux"),
        "deterministic": bool(keywords.get("deterministic")),
    }


def has_terms(keywords: dict[str, Any]) -> bool:
    """Whether the layer adds to its mask."""
    get = keywords.get
    return get("position_bias") is not None or get("indices") is not None or get("block_indices") is not None
