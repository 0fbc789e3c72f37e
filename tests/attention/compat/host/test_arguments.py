"""What `attn.compat` takes and refuses, and its padding helpers."""

import inspect
import warnings

import pytest
import torch

import attn
from attn import compat

OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FA2 = {
    "func": f"q k v {OPTIONS}",
    "qkvpacked_func": f"qkv {OPTIONS}",
    "kvpacked_func": f"q kv {OPTIONS}",
    "varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
    "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
}
X = torch.randn(2, 4, 2, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FA2)
def test_the_order_is_fa2s(name):
    parameters = inspect.signature(getattr(compat, f"flash_attn_{name}")).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == FA2[name].split()


def test_fa3s_keywords_for_speed_change_nothing():
    out = compat.flash_attn_func(
        X, X, X, num_splits=1, pack_gqa=True, sm_margin=4, qv=None, attention_chunk=0
    )
    assert torch.equal(out, attn.attention(X, X, X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k_descale": torch.ones(2, 2)}, "k_descale .* no FP8"),
        (dict.fromkeys("qkv", X[..., :5].to(torch.float8_e4m3fn)), "no FP8"),
        ({"attention_chunk": 2}, "attention_chunk is not supported"),
        ({"casual": True}, "unexpected keyword argument 'casual'"),
        ({"q": X[..., :5], "k": X[..., :6]}, "one head dimension, got 5 and 6"),
    ],
)
def test_what_is_refused_is_named(arguments, message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        compat.flash_attn_func(**dict.fromkeys("qkv", X) | arguments)


def test_a_stack_of_the_wrong_size_is_named():
    with pytest.raises(ValueError, match=r"qkv must be \(batch, length, 3, heads, dim\)"):
        compat.flash_attn_qkvpacked_func(torch.stack([X, X], 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cache_seqlens": 4}, r"cache_seqlens\[0\] is 4, with 1 new tokens"),
        ({"cache_seqlens": torch.tensor([1, -1])}, r"cache_seqlens\[1\] is -1"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens must have shape \(2,\)"),
        ({"cache_seqlens": None}, "appending needs"),
        ({"v": None}, "appending needs"),
        ({"v": X[:, :2]}, "v must be"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, r"cache_batch_idx\[1\] is 2"),
        ({"cache_leftpad": torch.tensor([3, 0])}, r"cache_leftpad\[0\] is 3"),
        ({"block_table": torch.tensor([[0, -1], [1, 0]]), "cache_seqlens": 4}, r"block_table\[0, 1\] is -1"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "rotary_cos ends too soon"),
        ({"rotary_cos": torch.ones(9, 4)}, "must both be tensors"),
    ],
)
def test_a_bad_append_writes_nothing(arguments, message):
    cache, new = torch.zeros_like(X), X[:, :1]
    with pytest.raises((TypeError, ValueError), match=message):
        compat.flash_attn_with_kvcache(
            new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 2} | arguments
        )
    assert not cache.any()


@pytest.mark.parametrize("used", [None, 3])
def test_a_cache_may_have_spare_rows_and_be_as_short_as_the_queries(used):
    with warnings.catch_warnings(action="error"):
        out = compat.flash_attn_with_kvcache(X[:1], X, X, cache_seqlens=used, causal=True)
    torch.testing.assert_close(out, attn.attention(X[:1], X[:1, :used], X[:1, :used], causal=True))


def test_pages_fail_only_in_backward():
    q, cu = X[0].clone().requires_grad_(), torch.tensor([0, 4])
    out = compat.flash_attn_varlen_func(q, X, X, cu, cu, 4, 4, block_table=torch.tensor([[1]]))
    torch.testing.assert_close(out, attn.attention(X[:1], X[1:], X[1:])[0])
    with pytest.raises(NotImplementedError, match="block_table has no backward"):
        out.sum().backward()


def test_unpadding_and_padding_again():
    x, mask = X.clone().requires_grad_(), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, indices, cu, longest, used = compat.bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), cu.tolist(), longest, used.tolist()) == ([1, 2, 3, 4], [0, 3, 4], 3, [2, 1])
    assert cu.dtype == used.dtype == torch.int32
    again, kept = compat.bert_padding.pad_input(tokens, indices, 2, 4), (mask + unused)[..., None, None]
    assert torch.equal(again, X * kept)
    assert torch.equal(torch.autograd.grad(again, x, X)[0], X * kept)


def test_unpadding_rows_of_several_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cu, longest = compat.bert_padding.unpad_input_for_concatenated_sequences(X, lengths)
    assert (indices.tolist(), cu.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
