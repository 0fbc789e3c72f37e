"""Small random models, and the batches that the tests give them."""

import torch
import transformers
from transformers import AutoModelForCausalLM

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # sharp attention, so that a wrong mask shows
    "pad_token_id": 0,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": None}
DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {**GROUPED, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}
IDS = torch.randint(1, 50, (3, 12), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(12) < torch.tensor([[12], [10], [3]])).long()
PADDING = {"none": torch.ones_like(RIGHT), "left": RIGHT.flip(1), "right": RIGHT}


def build(family, settings, implementation="attn", auto=AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return auto.from_config(config, attn_implementation=implementation).eval()


def assert_same_as_eager(function, family, settings, auto=AutoModelForCausalLM):
    found, expected = (function(build(family, settings, name, auto)) for name in ("attn", "eager"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
