"""What the general rules cannot guess, by model type: fields of the configuration, and inputs."""

import torch

_SECTIONS = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 3, 3],
    "partial_rotary_factor": 1.0,
}
_BERT = {"model_type": "bert"}
_DECODER = _BERT | {"is_decoder": True, "add_cross_attention": True}
_MUSIC = {
    "text_encoder": {"model_type": "t5"},
    "audio_encoder": {"model_type": "encodec"},
    "decoder": {},
}
_COMPASS = {"full_attention": _SECTIONS, "sliding_attention": _SECTIONS}
_INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 4}
_INDEXER |= {"indexer_compress_ratio": 2}
_FORECAST = {"prediction_length": 4, "context_length": 8}


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# For the configuration's constructor.
ARGUMENTS = {
    **_each("informer time_series_transformer", _FORECAST),
    **_each("musicgen musicgen_melody", _MUSIC),
    "encoder-decoder": {"encoder": _BERT, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": _BERT},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    **_each(
        "detr conditional_detr deformable_detr",
        {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}, "num_feature_levels": 1},
    ),
}

# Set once the configuration has been shrunk.
FIELDS = {
    **_each("glm4v_text glm_image_text glm_ocr_text", {"rope_parameters": _SECTIONS}),
    **_each("glm46v glm4v glmga glm_image glm_ocr", {"text_config.rope_parameters": _SECTIONS}),
    **_each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 16}),
    "hunyuan_vl": {"text_config.head_dim": 16, "text_config.rope_parameters": _SECTIONS},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _SECTIONS},
    "cohere_compass": {"text_config.rope_parameters": _COMPASS},
    "cohere_compass_text": {"rope_parameters": _COMPASS},
    "align": {"vision_config.depth_coefficient": 0.1, "vision_config.width_coefficient": 0.25}
    | {"vision_config.hidden_dim": 320, "projection_dim": 80},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "gemma4_audio": {"subsampling_conv_channels": [80, 4]},
    "qwen4_exp_text": _INDEXER,
    "qwen4_exp": {f"text_config.{name}": value for name, value in _INDEXER.items()},
    "blip-2": {"image_token_index": 100},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": 32},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "dense"]},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "gemma3": {"mm_tokens_per_image": 4, "image_token_index": 100},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_layers_per_stack": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 1},
    "patchtsmixer": {"self_attn": True},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen2_5_omni": {"enable_audio_output": False},
    "step3p7": {"text_config.sliding_window": 4},
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0, "text_config.attention_dropout": 0.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "n_mamba_heads": 2,
        "tie_word_embeddings": False,
    },
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "vjepa2": {"crop_size": 32, "frames_per_clip": 2},
    **_each("sam sam_hq", {"prompt_encoder_config.image_embedding_size": 4}),
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def _ids(*shape):
    return torch.randint(8, 24, shape)


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _pairs(config):
    return {"pixel_values": torch.rand(1, 2, 3, 64, 64)}


def _features(width):
    return lambda config: {"input_features": torch.randn(3, 32, width)}


# Compared with `sdpa`, since `eager` is at fault. With no `attention_mask` it is not causal in the first two.
# It adds the Grounding DINO models' boolean mask to the scores. In `blt`, its arbitrary outputs at left
# padding reach real tokens.
AGAINST_SDPA = {"moshi", "kyutai_speech_to_text", "grounding-dino", "mm-grounding-dino", "blt"}

# Each takes the configuration.
INPUTS = {
    "blip_2_qformer": lambda config: {
        "query_embeds": torch.randn(3, 4, config.hidden_size),
        "encoder_hidden_states": torch.randn(3, 6, config.encoder_hidden_size),
    },
    "decision_transformer": lambda config: {
        "states": torch.randn(3, 4, config.state_dim),
        "actions": torch.randn(3, 4, config.act_dim),
        "returns_to_go": torch.randn(3, 4, 1),
        "timesteps": _ids(3, 4),
    },
    "dia": lambda config: {
        "input_ids": _ids(3, 10),
        "decoder_input_ids": _ids(3, 5, config.decoder_config.num_channels),
    },
    "gemma4_vision": lambda config: {
        "pixel_values": torch.rand(1, 36, 3 * config.patch_size**2),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None],
    },
    "idefics": lambda config: {
        "input_ids": _ids(3, 10),
        "pixel_values": torch.randn(3, 1, 3, *[config.vision_config.image_size] * 2),
        "image_attention_mask": _ones(3, 10, 1),
    },
    "pix2struct": lambda config: {
        "flattened_patches": torch.rand(3, 8, config.vision_config.patch_embed_hidden_size + 2),
        "decoder_input_ids": _ids(3, 5),
    },
    "qwen3_asr_encoder": lambda config: {
        "input_features": torch.randn(3, config.num_mel_bins, 100),
        "input_features_mask": _ones(3, 100),
    },
    "fun_asr_nano_encoder": lambda config: {
        "input_features": torch.randn(3, 16, 560),
        "input_features_mask": _ones(3, 16),
    },
    "timesfm": lambda config: {
        "past_values": torch.randn(3, 128),
        "past_values_padding": 0 * _ones(3, 128),
        "freq": 0 * _ones(3, 1),
    },
    "udop": lambda config: {
        "input_ids": _ids(3, 10),
        "bbox": torch.rand(3, 10, 4),
        "decoder_input_ids": _ids(3, 5),
    },
    "xclip": lambda config: {
        "input_ids": _ids(3, 10),
        "pixel_values": torch.randn(
            1, config.vision_config.num_frames, 3, *[config.vision_config.image_size] * 2
        ),
    },
    "video_llama_3_vision": lambda config: {
        "pixel_values": torch.randn(16, 3 * config.patch_size**2),
        "grid_thw": torch.tensor([[1, 4, 4]]),
        "merge_sizes": torch.tensor([2]),
    },
    **_each("lightglue superglue", _pairs),
    **_each("granite_speech5_ctc granite_speech5_encoder", _features(320)),
    **_each(
        "musicgen musicgen_melody",
        lambda config: {
            "input_ids": _ids(3, 10),
            "decoder_input_ids": _ids(3 * config.decoder.num_codebooks, 5),
        },
    ),
}
