"""Shrink any model type's default configuration, and build it with sharp attention."""

import contextlib
import copy
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from attention.integrations.transformers.sweep.overrides import ARGUMENTS, FIELDS

VOCABULARY, WINDOW, IMAGE_PATCHES = 128, 4, 4
_MOST_ENTRIES = 2**22
_HEADS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    {k: v for k, v in auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.items() if k.startswith("musicgen")},
    {
        k: v
        for k, v in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if k not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    },
    auto.MODEL_MAPPING_NAMES,
    *(table for name, table in vars(auto).items() if re.fullmatch(r"MODEL_FOR_\w+_MAPPING_NAMES", name)),
)
MODEL_TYPES = sorted({name for table in _HEADS for name in table})
_DEPTH = r"(.*_)?(n|num)_(\w+_)?(layers?|blocks)|(.*_)?depth|(encoder|decoder)_layers"
_REQUIRED = {
    "vocab_size": VOCABULARY,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "n_routed_experts": 4,
}
_REQUIRED |= {"num_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2}
_WIDTH = (
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|lora_rank|projection_dim"
    r"|output_dim|channels|conv_dim|_width)\w*|dim"
)
_PER_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")


def model_class(model_type):
    name = next(table[model_type] for table in _HEADS if model_type in table)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def configurations(model_type):
    """From the smallest to the one that changes least. The first that `eager` can run is used."""
    for width in (32, 256, None):
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(ARGUMENTS.get(model_type, {})))
        _shrink(config, width, {})
        for path, value in FIELDS.get(model_type, {}).items():
            *parents, name = path.split(".")
            setattr(functools.reduce(getattr, parents, config), name, copy.deepcopy(value))
        yield config


def build(model_type, config):
    def limit(module, name, parameter):
        if parameter is not None and parameter.numel() > _MOST_ENTRIES:
            raise MemoryError(f"{type(module).__name__}.{name} has shape {tuple(parameter.shape)}")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        model = model_class(model_type)._from_config(config, attn_implementation="attn", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_floating_point():
                continue
            if sum(size > 1 for size in parameter.shape) > 1:
                fan_in = (
                    parameter.shape[-1]
                    if parameter.dim() == 3 and parameter.shape[-1] > 15
                    else parameter[0].numel()
                )
                parameter.normal_(std=fan_in**-0.5)
            else:  # gates and layer scales that start at zero would hide attention
                parameter.add_(torch.rand_like(parameter), alpha=0.3)
    for module in model.modules():
        if isinstance(module, (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d)):
            module.register_forward_pre_hook(_limit_input)
    return model.eval()


def _limit_input(module, arguments):
    if arguments and arguments[0].numel() > _MOST_ENTRIES // 4:
        raise MemoryError(f"{type(module).__name__} is given shape {tuple(arguments[0].shape)}")


def _shrink(config, width, token_ids):
    old = dict(vars(config))
    for name, value in old.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, width, token_ids)
        elif value is None and name in _REQUIRED:
            _set(config, name, _REQUIRED[name])
        elif type(value) is int:
            _set(config, name, _smaller(name, value, old, width, token_ids))
        elif isinstance(value, (list, tuple)) and value and all(type(x) is int for x in value):
            if re.fullmatch(r"\w*token_ids?", name):
                _set(config, name, type(value)(_smaller("token_id", x, old, width, token_ids) for x in value))
            elif name == "depths":
                _set(config, name, type(value)(min(x, 2) for x in value))
            elif name == "image_size":
                _set(config, name, type(value)(_smaller(name, x, old, width, token_ids) for x in value))
            elif "intermediate_size" in name:
                _set(config, name, type(value)(min(x, 32) for x in value))
            elif width is not None and re.fullmatch(_WIDTH, name):
                _set(config, name, type(value)(width if x >= 64 else x for x in value))
    _keep_each_kind_of_layer(config, old)
    if old.get("_out_indices") and "depths" not in old and old.get("num_hidden_layers", 0) > 2:  # a backbone
        stages = len(old["_out_indices"])
        config.num_hidden_layers, config.stage_names = stages, old["stage_names"][: stages + 1]
        config._out_indices, config._out_features = list(range(1, stages + 1)), config.stage_names[1:]


def _keep_each_kind_of_layer(config, old):
    name = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    depth = old.get(name)
    lists = {k: v for k, v in old.items() if isinstance(v, (list, tuple)) and len(v) == depth}
    if type(depth) is not int or depth <= 2 or "depths" in old:
        return
    kinds = next((lists[k] for k in _PER_LAYER if k in lists), [None] * depth)
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, depth - 1]
    _set(config, name, len(kept))
    for key, values in lists.items():
        _set(config, key, type(values)(getattr(config, key)[index] for index in kept))


def _smaller(name, value, old, width, token_ids):
    def named(pattern):
        return re.fullmatch(pattern, name)

    if named(r"(\w+_)?token_(id|index)|\w+_token|pad_index"):
        return value if value < 8 else token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))
    if named(r"\w*vocab_size\w*"):
        return min(value, VOCABULARY)
    if name == "num_layers" and "depths" in old:  # the number of stages
        return value
    if named(r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers"):
        return 0
    if named(_DEPTH):
        return min(value, 2)
    if named(r"first_k_dense_replace|n_group|topk_group"):
        return min(value, 1)
    if named(r"\w*experts_per_tok\w*|moe_k|moe_topk|top_k\w*"):
        return min(value, 2)
    if named(r"\w*experts"):
        return min(value, 4)
    if named(r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size|index_topk"):
        return min(value, WINDOW)
    if named(r"\w*(intermediate|ffn|ff|mlp|inner|feedforward)(_\w+)?") and value > 64:
        return 32
    if named(r"\w*max_position_embeddings|\w*chunk_size"):
        return min(value, 512 if "position" in name else 8)
    if name == "index_n_heads":  # with few, an indexer's scores tie at zero
        return min(value, 24)
    if named(r"num_filters|upsample_initial_channel"):
        return min(value, 4 if name == "num_filters" else 32)
    if named(r"num_queries|num_query_tokens|num_codebooks|num_quantizers|n_latents"):
        return min(value, 8)
    if named(r"max_source_positions"):
        return min(value, 32)
    if name == "image_size" and type(old.get("patch_size")) is int and width is not None:
        return min(value, IMAGE_PATCHES * old["patch_size"])
    if name == "image_size" and "patch_size" not in old:
        return min(value, 64)
    if width is None:
        return value
    if name in ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads"):
        return 4
    if name in ("mamba_d_head", "mamba_head_dim", "mamba_headdim"):
        return width // 2
    if name in ("mamba_d_state", "ssm_state_size"):
        return 4
    if named(r"\w*(key_value|kv)_heads?|n_head_kv"):
        heads = old.get("num_attention_heads", value)
        return 1 if type(heads) is int and value < heads else 2
    if named(r"(?!mamba|ssm)\w*heads?"):
        return min(value, 2)
    if named(r"(?!mamba|ssm)\w*(head_dim|head_size|d_kv|kv_channels)"):
        return value if width > 32 else 32 if name in ("qk_head_dim", "index_head_dim") else 16
    if named(_WIDTH):
        return width if value >= 64 else value
    return value


def _set(config, name, value):
    with contextlib.suppress(AttributeError, NotImplementedError):  # derived from another field
        setattr(config, name, value)
