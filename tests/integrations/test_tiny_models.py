"""Random models of several families, against Transformers' eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import attn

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


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("family", DECODERS)
def test_logits_and_gradients(family, padding):
    def train(model):
        model.gradient_checkpointing_enable({"use_reentrant": padding == "left"})
        logits = model.train()(IDS, PADDING[padding], use_cache=False).logits[PADDING[padding].bool()]
        logits.square().mean().backward()
        return logits, [parameter.grad for parameter in model.parameters()]

    assert_same_as_eager(train, family, DECODERS[family])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("family", DECODERS)
def test_generation_past_the_window(family, padding, cache):
    # A query that sees no key gives zeros here and an average in eager, so every row ends within the window.
    rows = slice(2) if padding == "right" else slice(3)

    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
        result = model.generate(IDS[rows], attention_mask=PADDING[padding][rows], max_new_tokens=6, **options)
        return result.sequences, result.logits

    assert_same_as_eager(generate, family, DECODERS[family])


@pytest.mark.parametrize("family", DECODERS)
def test_several_queries_on_top_of_a_cache(family):
    def in_two_parts(model):
        cache = model(IDS[:2, :7], PADDING["left"][:2, :7]).past_key_values
        return model(IDS[:2, 7:], PADDING["left"][:2], past_key_values=cache).logits

    assert_same_as_eager(in_two_parts, family, DECODERS[family])


@pytest.mark.parametrize("given", ["no cache", "an empty cache", "a mask of ones", "prefix sums"])
@pytest.mark.parametrize("family", DECODERS)
def test_packed_documents_do_not_see_each_other(family, given):
    lengths = [7, 1, 4, 3, 9]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 12)
    cu = torch.tensor([0, *lengths]).cumsum(0).int()
    options = {
        "no cache": {"position_ids": positions, "use_cache": False},
        "an empty cache": {"position_ids": positions},
        "a mask of ones": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "prefix sums": {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu},  # rotary scores depend on distance alone
    }[given]
    found = build(family, DECODERS[family])(IDS[:2], **options).logits
    eager = build(family, DECODERS[family], "eager")
    expected = torch.cat([eager(ids[None]).logits[0] for ids in IDS[:2].flatten().split(lengths)])
    torch.testing.assert_close(found.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize(("family", "more"), [("bert", {}), ("modernbert", {"local_attention": 4})])
def test_encoders(family, more, padding):
    mask = PADDING[padding]
    assert_same_as_eager(
        lambda model: model(IDS, mask).last_hidden_state[mask.bool()], family, SIZES | more, AutoModel
    )


def test_cross_attention():
    sides = {"attention_heads": 4, "layers": 1, "ffn_dim": 32}
    settings = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    settings |= {"vocab_size": 50, "d_model": 32, "init_std": 0.3}
    assert_same_as_eager(
        lambda model: model(IDS, RIGHT, decoder_input_ids=IDS[:, :5]).last_hidden_state,
        "bart",
        settings,
        AutoModel,
    )


def test_a_model_that_makes_no_mask():
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    settings = SIZES | {"image_size": 8, "patch_size": 2}
    assert_same_as_eager(
        lambda model: model(pixels).last_hidden_state, "clip_vision_model", settings, AutoModel
    )


def test_dropout_reaches_the_kernel_in_training_alone():
    model = build("llama", GROUPED | {"attention_dropout": 0.5})
    assert torch.equal(model(IDS).logits, model(IDS).logits)
    assert not torch.equal(model.train()(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("family", "more", "mask", "words"),
    [
        ("llama", {}, torch.ones(3, 1, 12, 12, dtype=torch.bool), "a ready-made mask"),
        ("mistral", {"sliding_window": 4}, RIGHT | RIGHT.flip(1), "padding between tokens, as in row 2"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, None, "attention sinks"),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 32}, None, "chunked_overlay"),
        ("roformer", {"is_decoder": True}, None, "arithmetic of its own"),
    ],
)
def test_what_cannot_be_expressed_is_refused(family, more, mask, words):
    with pytest.raises(NotImplementedError, match=words):
        build(family, GROUPED | more)(IDS, mask)


def test_a_model_that_takes_its_mask_for_a_tensor_is_told_why_it_is_none():
    with pytest.raises(AttributeError, match=r"arithmetic of its own \(it reads \.size\)"):
        build("xglm", SIZES | {"ffn_dim": 32})(IDS)


def test_a_mask_that_no_layer_uses_is_not_refused():
    """Qwen2-MoE always makes a sliding mask, by default with a window of no tokens."""
    experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    assert_same_as_eager(lambda model: model(IDS).logits, "qwen2_moe", GROUPED | experts)


def test_a_compiled_model():
    models = torch.compile(build("llama", GROUPED), backend="eager"), build("llama", GROUPED, "eager")
    found, expected = (model(IDS, RIGHT, use_cache=False).logits[RIGHT.bool()] for model in models)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_older_transformers_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.4 or later, got 5\.3\.0"):
        attn.integrations.transformers.register()


def test_importing_the_integration_does_not_import_transformers():
    script = (
        "import attn, sys; attn.integrations.transformers.register; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
