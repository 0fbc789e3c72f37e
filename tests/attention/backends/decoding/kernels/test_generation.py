"""Transformers' `generate` on the decoding kernel, in float16, against `eager` in float32."""

import pytest
import torch

import attn
from attn.backends.decoding import launch
from attn.integrations.transformers import attend, describe_mask
from support.models import DECODERS, GROUPED, IDS, PADDING, build
from support.target import DEVICE

NEW_TOKENS = 5
# With both experts in use, rounding cannot change a token's route.
FAMILIES = DECODERS | {"gpt_oss": DECODERS["gpt_oss"] | {"num_experts_per_tok": 2}}
FAMILIES["gpt_oss"] |= {"experts_implementation": "batched_mm"}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    attn.integrations.transformers.register()
    if DEVICE.type == "cpu":  # where PyTorch's kernel comes first
        monkeypatch.setenv("ATTN_BACKENDS", "triton,math")


@pytest.fixture
def launches(monkeypatch):
    """The `Launch` of each step's call of the kernel. On a CPU it serves these short prompts too."""
    made, run = [], launch.Launch.run

    def noting(self, *tensors):
        if self.call.extent.max_q == 1:
            made.append(self)
        return run(self, *tensors)

    monkeypatch.setattr(launch.Launch, "run", noting)
    return made


def logits(model, padding, **options):
    """Of each new token. The tokens are fixed, so that all models get the same."""
    generated = model.generate(
        IDS.to(DEVICE),
        attention_mask=PADDING[padding].to(DEVICE),
        max_new_tokens=NEW_TOKENS,
        prefix_allowed_tokens_fn=lambda row, tokens: [len(tokens) + row],
        **{"output_logits": True, "return_dict_in_generate": True, "disable_compile": True} | options,
    )
    return torch.stack(generated.logits)


def assert_as_close_as_eager(found, family, settings, padding):
    eager = build(family, settings, "eager").to(DEVICE, torch.float16)
    plain = logits(eager, padding)
    exact = logits(eager.float(), padding)
    assert (found - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.calls("decoding")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_is_one_launch_in_each_layer(family, padding, cache, launches):
    model = build(family, FAMILIES[family]).to(DEVICE, torch.float16)
    assert_as_close_as_eager(
        logits(model, padding, cache_implementation=cache), family, FAMILIES[family], padding
    )
    assert len(launches) == (NEW_TOKENS - 1) * model.config.num_hidden_layers
    kinds = set(getattr(model.config, "layer_types", None) or [None])
    assert len(set(launches)) <= (NEW_TOKENS - 1) * len(kinds)


@pytest.mark.parametrize("cause", ["turned off", "head dimension", "autocast"])
@pytest.mark.filterwarnings("ignore::attn.FallbackWarning")
def test_without_the_kernel_the_real_keys_are_gathered(cause, launches, monkeypatch):
    settings = GROUPED | {"head_dim": 264 if cause == "head dimension" else 8, "initializer_range": 0.1}
    model = build("llama", settings).to(DEVICE, torch.float16)
    if cause == "turned off":
        monkeypatch.setenv("ATTN_BACKENDS", "sdpa,math")
    monkeypatch.setattr("attn.integrations.transformers.explicit.attend", None)
    with torch.autocast(DEVICE.type, torch.float16, enabled=cause == "autocast"):
        found = logits(model, "left")
    assert_as_close_as_eager(found, "llama", settings, "left")
    assert not launches


@pytest.mark.calls("decoding")
def test_one_compiled_step_serves_every_padding():
    from transformers import CompileConfig, StaticCache

    torch.compiler.reset()
    config = CompileConfig(
        fullgraph=True, **{} if DEVICE.type == "cuda" else {"backend": "eager", "mode": None}
    )
    config._compile_all_devices = True
    model = build("llama", GROUPED).to(DEVICE, torch.float16)
    cache = StaticCache(model.config, 40)
    for padding, stance in (("none", "default"), ("left", "fail_on_recompile")):
        cache.reset()
        with torch.compiler.set_stance(stance):
            found = logits(
                model, padding, past_key_values=cache, compile_config=config, disable_compile=False
            )
        assert_as_close_as_eager(found, "llama", GROUPED, padding)


def test_a_mask_of_ones_suits_any_number_of_keys():
    from transformers.masking_utils import bidirectional_mask_function

    q, k = (torch.randn(2, 2, length, 8, dtype=torch.float16, device=DEVICE) for length in (1, 7))
    request = {"batch_size": 2, "q_length": 1, "kv_length": 5, "mask_function": bidirectional_mask_function}
    with torch.no_grad():
        mask = describe_mask(attention_mask=torch.ones(2, 5, device=DEVICE), dtype=q.dtype, **request)
        found, _ = attend(torch.nn.Identity(), q, k, k, mask)
    expected = attn.attention(q, k, k, qkv_format="bhsd")
    torch.testing.assert_close(found, expected.transpose(1, 2))
