"""Seeded properties of `strategy="documents"`: its layout, what it fetches, and its answers over gloo."""

import collections
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention.parallel.trials import WORLDS, dealt, judge, parallel, run_sharded
from attn.parallel.balancer import balance
from attn.parallel.documents import DocumentMask
from support.cases import Case

SIDES = st.none() | st.just(0) | st.integers(0, 45)
LENGTHS = st.lists(st.integers(0, 3) | st.integers(0, 70), min_size=1, max_size=6).map(tuple)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@seeded(150)
@given(
    st.lists(st.integers(0, 9) | st.integers(0, 900) | st.integers(0, 90_000), max_size=30),
    st.integers(1, 17),
)
def test_every_token_has_one_rank_and_counts_are_even(lengths, ranks):
    shards = balance(tuple(lengths), ranks)
    reached = [0] * len(lengths)
    for document, start, stop in sorted(chunk for shard in shards for chunk in shard):
        assert reached[document] == start < stop
        reached[document] = stop
    assert reached == lengths
    counts = [sum(stop - start for _, start, stop in shard) for shard in shards]
    assert len(counts) == ranks
    assert max(counts) <= max(1.03 * min(counts), min(counts) + 1)


@pytest.mark.parametrize("median", [1100, 3000, 8000])
def test_real_batches_are_even_in_cost_and_keep_short_documents_whole(median):
    generator, evenness = random.Random(median + 1), []
    for _ in range(20):
        lengths = []
        while left := 65536 - sum(lengths):
            lengths.append(min(left, math.ceil(generator.lognormvariate(math.log(median), 1.4))))
        shards = balance(tuple(lengths), 8)
        pairs = [sum(stop**2 - start**2 for _, start, stop in shard) for shard in shards]
        evenness.append(sum(pairs) / 8 / max(pairs))
        chunks = collections.Counter(chunk.document for shard in shards for chunk in shard)
        assert all(count == 1 for document, count in chunks.items() if lengths[document] <= 1024)
    assert sum(evenness) / 20 > 0.9


def test_equal_documents_are_not_cut():
    assert [len(shard) for shard in balance((4096,) * 16, 8)] == [2] * 8


def seen(rows, keys, window):
    """Of one rectangle, whose window is aligned bottom-right."""
    left, right = (math.inf if side is None else side for side in window)
    shift = len(keys) - len(rows)
    return [
        (row, key)
        for i, row in enumerate(rows)
        for j, key in enumerate(keys)
        if -left <= j - i - shift <= right
    ]


@seeded(120)
@given(LENGTHS, SIDES, SIDES, st.integers(1, 6))
def test_each_pair_is_computed_once_and_each_key_is_fetched_once_if_it_is_seen(lengths, left, right, ranks):
    mask, shards = DocumentMask(lengths, balance(lengths, ranks), (left, right)), dealt(lengths, ranks)
    computed = []
    for rank, fetches in enumerate(mask.fetches()):
        own = shards[rank]
        fetched = [shards[held.rank][i] for _, lacking in fetches for held in lacking for i in held.in_shard]
        remote = mask.remote(fetches)
        assert len(remote) <= (1 if mask.is_seamless else 3)
        for calls, keys in (([mask.local(rank)], own), (remote, fetched)):
            pairs = []
            for rows, columns, window in (rectangle for call in calls for rectangle in call):
                visible = seen([own[i] for i in rows], [keys[i] for i in columns], window)
                assert len({row for row, _ in visible}) == len(rows), "a query sees nothing"
                pairs += visible
            assert sorted({key for _, key in pairs}) == sorted(keys)
            computed += pairs
    documents = (range(sum(lengths[:number]), sum(lengths[: number + 1])) for number in range(len(lengths)))
    assert sorted(computed) == [pair for tokens in documents for pair in seen(tokens, tokens, mask.window)]


def attend(case):
    return run_sharded(parallel("documents"), case)


@seeded(60)
@given(
    st.sampled_from(WORLDS),
    LENGTHS,
    st.sampled_from([(None, 0), (None, None)]) | st.tuples(SIDES, SIDES),
    st.sampled_from([(2, 2), (4, 2), (3, 1)]),
    st.sampled_from([None, None, 2.0]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_batch_matches_one_process(worlds, size, lengths, window, heads, softcap, sinks, dtype):
    options = {"window_size": window, "softcap": softcap, "sinks": sinks, "dtype": dtype}
    case = Case("drawn", lengths, layout="packed", heads=heads, dims=(16, 16), **options)
    judge(case, worlds[size].run(attend, case), "documents")
