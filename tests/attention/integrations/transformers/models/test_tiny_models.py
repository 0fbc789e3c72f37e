"""Random models of several families, against Transformers' eager attention."""

import subprocess
import sys
import types

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import attn
from support.models import DECODERS, GROUPED, IDS, PADDING, RIGHT, SIZES, assert_same_as_eager, build

LLAMA4 = {"intermediate_size_mlp": 32, "num_local_experts": 2}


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


@pytest.mark.parametrize(
    "given", ["no cache", "an empty cache", "ids from 1", "a mask of ones", "prefix sums"]
)
@pytest.mark.parametrize("family", DECODERS)
def test_packed_documents_do_not_see_each_other(family, given):
    lengths = [7, 1, 4, 3, 9]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 12)
    cu = torch.tensor([0, *lengths]).cumsum(0).int()
    options = {
        "no cache": {"position_ids": positions, "use_cache": False},
        "an empty cache": {"position_ids": positions},
        "ids from 1": {"position_ids": positions + 1},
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
    ("family", "more"),
    [
        ("llama", {}),
        ("llama", {"is_causal": False}),
        ("eurobert", {"bos_token_id": 1, "mask_token_id": 2}),
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 16}),  # only its mask gets the position ids
    ],
)
@pytest.mark.parametrize("pads", [0, 1])
def test_rows_that_are_packed_and_padded(family, more, pads, calls):
    lengths = [6, 6, 5, 7 - pads]
    positions = torch.cat([torch.arange(length) for length in (*lengths, pads)]).view(2, 12)
    real = torch.arange(24).view(2, 12) < 24 - pads
    model, eager = (build(family, GROUPED | more, name, AutoModel) for name in ("attn", "eager"))
    found = model(IDS[:2], real.long() if pads else None, position_ids=positions).last_hidden_state[real]
    expected = torch.cat([eager(ids[None]).last_hidden_state[0] for ids in IDS[:2][real].split(lengths)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert [call["qkv_format"] for call in calls] == ["thd"] * 2


def test_packed_documents_on_top_of_a_cache_are_refused():
    model = build("llama", GROUPED)
    cache = model(IDS[:1, :3]).past_key_values
    with pytest.raises(NotImplementedError, match="on top of a filled cache"):
        model(IDS[:1, :4], position_ids=torch.tensor([[3, 4, 0, 1]]), past_key_values=cache)


@pytest.mark.parametrize(
    ("family", "more", "mask", "is_explicit"),
    [
        ("llama", {}, torch.randn(3, 1, 12, 12, generator=torch.Generator().manual_seed(0)), True),
        ("mistral", {"sliding_window": 4}, RIGHT | RIGHT.flip(1), True),
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 4}, PADDING["left"], False),
    ],
    ids=["a 4D mask", "a window over padding between tokens", "chunks"],
)
def test_other_masks(family, more, mask, is_explicit, calls):
    real = mask.bool() if mask.dim() == 2 else slice(None)
    assert_same_as_eager(lambda model: model(IDS, mask).logits[real], family, GROUPED | more)
    assert {"attn_mask" in call for call in calls} == {is_explicit}


def test_a_learned_position_bias():
    def train(model):
        logits = model(IDS, RIGHT, decoder_input_ids=IDS[:, :5]).logits
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    assert_same_as_eager(train, "t5", sizes, AutoModelForSeq2SeqLM)


@pytest.mark.parametrize("has_image", [False, True])
def test_an_images_tokens_see_each_other(has_image, calls):
    text = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    settings = {"text_config": text, "vision_config": SIZES | {"image_size": 8, "patch_size": 2}}
    settings |= {"mm_tokens_per_image": 4, "image_token_index": 0}
    ids = IDS[:1].index_fill(1, torch.arange(3, 7), 0) if has_image else IDS[:1]
    batch = {"input_ids": ids, "token_type_ids": (ids == 0).long(), "attention_mask": torch.ones_like(ids)}
    batch |= {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)} if has_image else {}

    def run(model):
        torch.nn.init.normal_(
            model.model.multi_modal_projector.mm_input_projection_weight
        )  # it starts at zero
        generated = model.generate(
            **batch, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        return model(**batch).logits, generated.logits

    assert_same_as_eager(run, "gemma3", settings, AutoModelForImageTextToText)
    assert any("attn_mask" in call for call in calls) == has_image


def test_layers_that_share_keys_and_values():
    settings = GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4}
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
    settings |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}

    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(IDS, attention_mask=PADDING["left"], **options).logits

    assert_same_as_eager(generate, "gemma4_text", settings)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(family, calls):
    prompts = [IDS[0].tolist(), IDS[1, :3].tolist(), IDS[2, :7].tolist()]
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=32, max_batch_tokens=8)
    results = build(family, DECODERS[family], "paged|attn").generate_batch(
        prompts, generation, continuous_batching_config=batching, progress_bar=False
    )
    eager = build(family, DECODERS[family], "eager")
    expected = [
        eager.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist() for ids in prompts
    ]
    assert [result.generated_tokens for result in results.values()] == expected
    assert calls


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
        ("git", {"vision_config": SIZES}),
        ("roformer", {"is_decoder": True}),
    ],
)
def test_a_model_with_its_own_attention_says_so_and_runs(family, more):
    with pytest.warns(attn.FallbackWarning, match="computes attention itself"):
        assert_same_as_eager(lambda model: model(IDS, attention_mask=RIGHT).logits, family, SIZES | more)


def test_a_users_model_built_from_the_librarys_layers_keeps_attn(monkeypatch):
    source = """
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention
class MyAttention(LlamaAttention): ...
class MyModel(PreTrainedModel): ...
"""
    module = types.ModuleType("mine")
    monkeypatch.setitem(sys.modules, "mine", module)
    exec(source, vars(module))
    model = module.MyModel(transformers.LlamaConfig(attn_implementation="attn"))
    assert model.config._attn_implementation == "attn"


def test_is_causal_means_nothing_in_a_model_that_has_only_eager():
    model = build("markuplm", SIZES, auto=AutoModel)
    layer, x = model.encoder.layer[0].attention.self, torch.randn(1, 5, 32)
    expected = layer(x)[0]
    layer.is_causal = True
    assert torch.equal(layer(x)[0], expected)


def test_a_mask_that_no_layer_uses_is_not_refused():
    """Qwen2-MoE always makes a sliding mask, by default with a window of no tokens."""
    experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    assert_same_as_eager(lambda model: model(IDS).logits, "qwen2_moe", GROUPED | experts)


def test_an_older_transformers_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.4 or later, got 5\.3\.0"):
        attn.integrations.transformers.register()


def test_importing_the_integration_does_not_import_transformers():
    script = (
        "import attn, sys; attn.integrations.transformers.register; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
