"""Any mask that Transformers can ask for is equal to the matrix that it builds for sdpa."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

FUNCTIONS = st.one_of(
    st.just(masks.causal_mask_function),
    st.just(masks.bidirectional_mask_function),
    st.integers(1, 9).map(masks.sliding_window_causal_mask_function),
    st.integers(0, 9).map(masks.sliding_window_bidirectional_mask_function),
    st.integers(1, 5).map(lambda size: masks.chunked_causal_mask_function(size, torch.tensor([0, 2]))),
    st.just(masks.or_masks(masks.causal_mask_function, lambda b, h, q, kv: kv < 3)),
    st.just(masks.and_masks(masks.causal_mask_function, lambda b, h, q, kv: (kv + b) % 3 > 0)),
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


def keys_seen(mask, batch, queries, keys, **keywords):
    """With equal scores and one-hot values, a query's output is nonzero at the keys that it saw."""
    v = torch.eye(16)[:keys].expand(batch, 1, keys, 16)
    out, _ = AttentionInterface()["attn"](None, torch.zeros(batch, 2, queries, 16), v, v, mask, **keywords)
    return out[:, :, 0, :keys] > 0


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    FUNCTIONS, st.integers(1, 6), st.integers(0, 4), st.integers(0, 2), st.sampled_from([0, 0, 3]), st.data()
)
def test_each_real_query_sees_the_keys_that_it_sees_in_sdpa(function, queries, past, evicted, unfilled, data):
    keys, tokens = past + queries + unfilled, evicted + past + queries
    flags = st.lists(st.lists(st.booleans(), min_size=tokens, max_size=tokens), min_size=2, max_size=2)
    real = data.draw(st.none() | flags.map(torch.tensor))
    if tokens == keys == queries and data.draw(st.booleans()):
        function = masks.and_masks(
            function, masks.packed_sequence_mask_function(torch.tensor(data.draw(flags)).cumsum(1))
        )
    request = {"batch_size": 2, "q_length": queries, "kv_length": keys, "mask_function": function}
    request |= {"q_offset": evicted + past, "kv_offset": evicted, "attention_mask": real}
    expected = masks.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0]
    with torch.set_grad_enabled(data.draw(st.booleans())):
        found = keys_seen(AttentionMaskInterface()["attn"](**request), 2, queries, keys)
    is_padding = torch.zeros(2, queries, dtype=torch.bool) if real is None else ~real[:, -queries:]
    assert ((found == expected).all(-1) | (is_padding & ~found.any(-1))).all()


@pytest.mark.parametrize(
    "function",
    [
        masks.packed_sequence_mask_function(torch.tensor([[0, 1, 0, 0, 1, 1, 2]])),
        packed(masks.causal_mask_function, [[0, 2, 1, 3, 4, 5, 6]], [[0] * 7]),
        packed(
            masks.sliding_window_causal_mask_function(2), [[0, 1, 2, 3, 0, 1, 2]], [[0, 0, 0, 0, 1, 1, 1]]
        ),
        masks.sliding_window_causal_mask_function(0),
    ],
    ids=["documents that interleave", "ids that skip", "a window over ids", "a window of nothing"],
)
def test_rare_patterns(function):
    request = {"batch_size": 1, "q_length": 7, "kv_length": 7, "mask_function": function}
    expected = masks.sdpa_mask(**request, allow_is_causal_skip=False)[:, 0]
    assert torch.equal(keys_seen(AttentionMaskInterface()["attn"](**request), 1, 7, 7), expected)


def full_mask(length, real=None):
    request = {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": real}
    return AttentionMaskInterface()["attn"](**request, mask_function=masks.bidirectional_mask_function)


@pytest.mark.parametrize(
    ("positions", "documents"),  # a dot is padding
    [
        ("012012", "aaabbb"),
        ("123123", "aaabbb"),
        ("234232", "aaabbc"),
        ("567012", "aaabbb"),
        ("000120", "abcccd"),
        ("012789", "aaaaaa"),
        ("011123", "aaaaaa"),
        ("000344", "aaaaaa"),
        ("000000", "aaaaaa"),
        ("110120", "..aaab"),
        ("012010", "aaabb."),
        ("011234", "aa.aaa"),
        ("012345", "aa..aa"),
        ("012301", "aa.abb"),
    ],
)
def test_documents_begin_where_the_ids_of_real_tokens_restart(positions, documents):
    real = torch.tensor([[name != "." for name in documents]])
    seen = keys_seen(full_mask(6, real), 1, 6, 6, position_ids=torch.tensor([list(map(int, positions))]))
    assert seen[real].tolist() == [[key == query for key in documents] for query in documents if query != "."]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"position_ids": [[0, 1, 2, 3, 2, 3]]}, "position ids that fall"),
        ({"position_ids": [[0, 1, 5, 0, 1, 2]]}, "position ids that fall"),
        ({"cu_seq_lens_q": [0, 2, 5], "cu_seq_lens_k": [0, 2, 5]}, "do not rise from 0"),
        ({"cu_seq_lens_q": [0, 2, 6], "cu_seq_lens_k": [0, 3, 6]}, "that differ"),
        ({"cu_seq_lens_q": [0, 2, 6]}, "without a cu_seq_lens_k"),
        ({"head_mask": [1, 0]}, r"the keyword head_mask.*register\(ignore=\['head_mask'\]\)"),
    ],
)
def test_what_is_not_understood_is_refused(keywords, words):
    with pytest.raises(NotImplementedError, match=words):
        keys_seen(full_mask(6), 1, 6, 6, **{name: torch.tensor(x) for name, x in keywords.items()})


def test_a_keyword_can_be_declared_harmless(register):
    register(ignore=["task"])
    assert keys_seen(full_mask(6), 1, 6, 6, task="summary").all()


def test_a_layer_with_no_mask_is_causal_only_if_it_says_so():
    assert keys_seen(None, 1, 6, 6).all()
    assert torch.equal(keys_seen(None, 1, 6, 6, is_causal=True)[0], torch.ones(6, 6).tril().bool())


def test_a_model_may_compute_with_its_mask_and_change_it():
    mask, lowest = full_mask(3, torch.tensor([[1, 1, 0]])), torch.finfo(torch.float32).min
    assert mask.to("cpu") is mask
    for row in ((torch.zeros(3) + mask)[0, 0, 0], (1 * mask)[0, 0, 0], torch.cat([mask, mask])[1, 0, 0]):
        assert row.tolist() == [0, 0, lowest]
    mask[..., 0] = lowest
    assert keys_seen(mask, 1, 3, 3)[0].tolist() == [[False, True, False]] * 3


def test_a_mask_for_other_lengths_is_refused():
    causal = masks.causal_mask_function
    mask = AttentionMaskInterface()["attn"](batch_size=1, q_length=3, kv_length=3, mask_function=causal)
    with pytest.raises(NotImplementedError, match=r"\(1, 3, 3\) on attention over \(1, 3, 5\)"):
        keys_seen(mask, 1, 3, 5)
