"""Guess a model's inputs from its signature. A guess is used only if `eager` runs on it."""

import inspect

import torch

from attention.integrations.transformers.sweep.overrides import INPUTS

LENGTH, DOCUMENTS = 10, (6, 1, 3)
RIGHT_PADDED = (torch.arange(LENGTH) < torch.tensor([[10], [7], [6]])).long()
LEFT_PADDED = RIGHT_PADDED.flip(1)
BATCH = len(RIGHT_PADDED)


def parameters(model):
    return inspect.signature(model.forward).parameters


def find(config, *names, default=None):
    """The first of these fields, in the configuration or one of its parts."""
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    values = (getattr(part, name, None) for name in names for part in parts)
    return next((value for value in values if value is not None), default)


def tokens(*shape):
    ids = torch.randint(8, 24, shape)
    ids[:, 2] = 24  # CLIP pools at the largest id, which must not be padding
    return ids


def guesses(model):
    names, config = parameters(model), model.config
    text = {"input_ids": tokens(BATCH, LENGTH)} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": tokens(BATCH, 5)} if "decoder_input_ids" in names else {}
    if special := INPUTS.get(config.model_type):
        yield special(config)
        return
    if text:
        yield text | decoder
    for other in _other_inputs(names, config):
        yield other | text | decoder
        if text:
            yield other
    if text:
        yield {"input_ids": tokens(BATCH, LENGTH, find(config, "num_codebooks", "num_channels", default=2))}
    if "inputs_embeds" in names:
        yield {"inputs_embeds": torch.randn(BATCH, LENGTH, find(config, "hidden_size", default=32))}


def _other_inputs(names, config):
    vision = getattr(config, "vision_config", None) or config
    channels, size = find(vision, "num_channels", "in_channels", default=3), _image_size(vision)
    for name in ("pixel_values", "pixel_values_videos"):
        if name in names:
            frames = min(find(vision, "num_frames", "frames_per_clip", default=2), 32)
            yield {name: torch.randn(2 + ("input_ids" in names), channels, *size)}
            yield {name: torch.randn(BATCH, frames, channels, *size)}
            yield {name: torch.randn(BATCH, channels, 64, 64)}
    if "pixel_values" in names and "spatial_shapes" in names:
        patches = torch.randn(BATCH, 16, channels * vision.patch_size**2)
        shapes, mask = (
            torch.tensor([[4, 4], [3, 4], [2, 2]]),
            torch.arange(16) < torch.tensor([[16], [12], [4]]),
        )
        yield {"pixel_values": patches, "spatial_shapes": shapes, "pixel_attention_mask": mask.long()}
    if "grid_thw" in names:
        for image in _patches(vision):
            yield {next(iter(names)): image["pixel_values"], "grid_thw": image["image_grid_thw"]}
    bins = find(
        config,
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "feature_size",
        "input_dim",
        default=80,
    )
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 3200)}
        yield {"input_values": torch.randn(BATCH, 1, 7680)}
        yield {"input_values": torch.randn(BATCH, find(config, "max_length", default=64), bins)}
    if "input_features" in names:
        masks = [name for name in ("input_features_mask", "attention_mask") if name in names]
        yield {"input_features": torch.randn(BATCH, 64, bins)}
        yield {"input_features": torch.randn(BATCH, bins, 64)} | dict.fromkeys(
            masks[:1], torch.ones(BATCH, 64).long()
        )
        yield {"input_features": torch.randn(BATCH, 64, bins)} | dict.fromkeys(
            masks[:1], torch.ones(BATCH, 64).bool()
        )
        yield {
            "input_features": torch.randn(BATCH, bins, 2 * find(config, "max_source_positions", default=32))
        }
    if "past_values" in names:
        length = find(config, "context_length", default=32)
        yield {"past_values": torch.randn(BATCH, length, find(config, "num_input_channels", default=1))}
        yield {"past_values": torch.randn(BATCH, length)} | ({"freq": [0] * BATCH} if "freq" in names else {})
        past = length + max(find(config, "lags_sequence", default=[0]))
        future = find(config, "prediction_length", default=4)
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_observed_mask": torch.ones(BATCH, past),
            "past_time_features": torch.randn(BATCH, past, 0),
            "future_values": torch.randn(BATCH, future),
            "future_time_features": torch.randn(BATCH, future, 0),
        }


def with_an_image(model):
    """One row of text around one image, for each number of tokens that the image may take."""
    names, config = parameters(model), model.config
    vision, token = (
        getattr(config, "vision_config", None),
        find(config, "image_token_id", "image_token_index"),
    )
    if vision is None or token is None or not {"pixel_values", "input_ids"} <= names.keys():
        return
    pixels = torch.randn(1, 3, *_image_size(vision))
    sizes = {"image_sizes": torch.tensor([pixels.shape[2:]])} if "image_sizes" in names else {}
    images = (
        _patches(vision)
        if "image_grid_thw" in names
        else [{"pixel_values": x} | sizes for x in (pixels, pixels[None])]
    )
    for image in images:
        try:
            with torch.no_grad():
                features = model.get_image_features(**image, return_dict=True).pooler_output
            features = features if isinstance(features, torch.Tensor) else torch.cat(list(features))
        except Exception:  # a wrong guess
            continue
        ids = torch.cat([tokens(1, 3), torch.full((1, features[..., 0].numel()), token), tokens(1, 4)], 1)
        kinds = {
            name: (ids == token).long() for name in ("token_type_ids", "mm_token_type_ids") if name in names
        }
        yield {"input_ids": ids} | image | kinds


def _patches(vision):
    size, grid = find(vision, "patch_size", default=14), torch.tensor([[1, 4, 4]])
    size = size if isinstance(size, int) else size[0]
    shapes = [(3 * find(vision, "temporal_patch_size", default=1) * size**2,), (3, size, size)]
    return [{"pixel_values": torch.randn(16, *shape), "image_grid_thw": grid} for shape in shapes]


def _image_size(vision):
    size = find(vision, "image_size", "crop_size", default=64)
    return (size, size) if isinstance(size, int) else tuple(size)
