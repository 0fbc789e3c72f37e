"""Any mask that Transformers can ask for is either refused or equal to the matrix that it builds for sdpa."""

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

FUNCTIONS = st.one_of(
    st.just(masks.causal_mask_function),
    st.just(masks.bidirectional_mask_function),
    st.integers(1, 9).map(masks.sliding_window_causal_mask_function),
    st.integers(0, 9).map(masks.sliding_window_bidirectional_mask_function),
)


def remap_positions_for_packed_sequence(mask_function, position_ids):
    """What releases after the locked one, 5.27 among them, wrap around the pattern of packed documents."""

    def at_positions(row, head, query, key):
        return mask_function(row, head, position_ids[row, query], position_ids[row, key])

    at_positions.__module__ = masks.__name__
    return at_positions


def packed(function, positions, documents):
    remapped = remap_positions_for_packed_sequence(function, torch.tensor(positions))
    return masks.and_masks(remapped, masks.packed_sequence_mask_function(torch.tensor(documents)))


def keys_seen(mask, batch, queries, keys):
    """With equal scores and one-hot values, a query's output is nonzero at the keys that it saw."""
    v = torch.eye(16)[:keys].expand(batch, 1, keys, 16)
    out, _ = AttentionInterface()["attn"](None, torch.zeros(batch, 1, queries, 16), v, v, mask)
    return out[:, :, 0, :keys] > 0


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    FUNCTIONS, st.integers(1, 6), st.integers(0, 4), st.integers(0, 2), st.sampled_from([0, 0, 3]), st.data()
)
def test_each_real_query_sees_the_keys_that_it_sees_in_sdpa(function, queries, past, evicted, unfilled, data):
    keys, tokens = past + queries + unfilled, evicted + past + queries
    flags = st.lists(st.lists(st.booleans(), min_size=tokens, max_size=tokens), min_size=2, max_size=2)
    real = data.draw(st.none() | flags.map(torch.tensor))
    if real is None and tokens == keys == queries:
        function = masks.and_masks(
            function, masks.packed_sequence_mask_function(torch.tensor(data.draw(flags)).cumsum(1))
        )
    request = {"batch_size": 2, "q_length": queries, "kv_length": keys, "mask_function": function}
    request |= {"q_offset": evicted + past, "kv_offset": evicted, "attention_mask": real}
    expected = masks.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0]
    try:
        with torch.set_grad_enabled(data.draw(st.booleans())):
            found = keys_seen(AttentionMaskInterface()["attn"](**request), 2, queries, keys)
    except NotImplementedError:
        assert function not in (masks.causal_mask_function, masks.bidirectional_mask_function)
        reject()
    is_padding = torch.zeros(2, queries, dtype=torch.bool) if real is None else ~real[:, -queries:]
    assert ((found == expected).all(-1) | (is_padding & ~found.any(-1))).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (masks.or_masks(masks.causal_mask_function, masks.bidirectional_mask_function), "or_masks"),
        (masks.and_masks(masks.causal_mask_function, lambda b, h, q, kv: kv > 0), "the model's own function"),
        (masks.packed_sequence_mask_function(torch.tensor([[0, 1, 0]])), "interleave"),
        (packed(masks.causal_mask_function, [[0, 2, 1]], [[0, 0, 0]]), "skip within a document"),
    ],
)
def test_other_patterns_are_refused_where_they_are_used(function, words):
    mask = AttentionMaskInterface()["attn"](batch_size=1, q_length=3, kv_length=3, mask_function=function)
    with pytest.raises(NotImplementedError, match=words):
        keys_seen(mask, 1, 3, 3)


def test_a_window_over_the_position_ids_of_packed_documents():
    window = masks.sliding_window_causal_mask_function(2)
    function = packed(window, [[0, 1, 2, 3, 0, 1, 2]], [[0, 0, 0, 0, 1, 1, 1]])
    request = {"batch_size": 1, "q_length": 7, "kv_length": 7, "mask_function": function}
    expected = masks.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0]
    assert torch.equal(keys_seen(AttentionMaskInterface()["attn"](**request), 1, 7, 7), expected)


def test_a_mask_for_other_lengths_is_refused():
    causal = masks.causal_mask_function
    mask = AttentionMaskInterface()["attn"](batch_size=1, q_length=3, kv_length=3, mask_function=causal)
    with pytest.raises(NotImplementedError, match=r"\(1, 3, 3\) on attention over \(1, 3, 5\)"):
        keys_seen(mask, 1, 3, 5)
