"""A real model gives the same logits and greedy tokens as on Transformers' own sdpa."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="attn", dtype=torch.float32)


@pytest.fixture
def on_both(model, monkeypatch):
    """Runs a function on sdpa and then on attn, which must be what every layer calls."""
    calls = []

    def counted(*arguments, **options):
        calls.append(None)
        return attn.attention(*arguments, **options)

    monkeypatch.setattr("attn.integrations.transformers.layout.attention", counted)

    @torch.no_grad()
    def run(function):
        model.set_attn_implementation("sdpa")
        expected = function()
        assert not calls
        model.set_attn_implementation("attn")
        found = function()
        assert len(calls) >= model.config.num_hidden_layers
        return found, expected

    return run


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_with_padding(model, tokenizer, on_both, side):
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    real = batch.attention_mask.bool()
    assert not real.all()
    torch.testing.assert_close(*on_both(lambda: model(**batch).logits[real]), atol=5e-4, rtol=0)


def test_logits_of_packed_documents(model, tokenizer, on_both):
    documents = [torch.tensor(ids) for ids in tokenizer(PROMPTS).input_ids]
    ids, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(d)) for d in documents])[None]
    found, expected = on_both(lambda: model(ids, position_ids=positions, use_cache=False).logits)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens(model, tokenizer, on_both, cache):
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    found, expected = on_both(
        lambda: model.generate(**batch, max_new_tokens=8, do_sample=False, cache_implementation=cache)
    )
    assert found.tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(found[0])
