"""Which ranks' keys share a kernel call, and whether their messages put each key in its place."""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attn.parallel.context import _need
from attn.parallel.layout import Layout
from attn.parallel.peers import Run
from attn.parallel.pieces import TO_DIAGONAL, UNMASKED, Mask
from attn.parallel.ring import Ring
from attn.parallel.turns import fetches, turns
from support.cases import Case


def described(lengths, ranks=8, layout="packed", window=TO_DIAGONAL, **options):
    case = Case("", lengths, layout=layout, heads=(16, 16), dims=(128, 128), **options)
    lengths = lengths if layout == "packed" else lengths[:1]
    return Mask(Layout(lengths, lengths), window, layout == "packed", ranks), case.call("cpu", None)


SCHEDULES = {
    "a few documents": (described((16384, 4000, 0, 12384, 32768)), 5),
    "a few short ones": (described((64,) * 4), 5),
    "more short ones": (described((16384, *(2048,) * 7)), 8),
    "more long ones": (described((65536,) * 8), 5),
    "hundreds beside a long one": (described((2**21, *(512,) * 300)), 8),
    "unmasked": (described((64,), layout="dense", window=UNMASKED), 5),
    "a batch of short ones": (described((64,) * 5, layout="dense"), 8),
    "a batch of long ones": (described((65536,) * 5, layout="dense"), 5),
    "deterministic": (described((16384,), deterministic=True), 8),
    "an odd ring": (described((70,), 7), 7),
    "two ranks": (described((64,), 2), 2),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_all_ranks_pair_alike_and_the_backend_is_asked_for_just_such_blocks(name):
    (mask, call), count = SCHEDULES[name]
    rings = [Ring(mask, call, rank) for rank in range(mask.ranks)]
    calls = [[block.call for step in ring.steps for block in step.blocks] for ring in rings]
    assert set(map(len, calls)) == {count}

    def sizes(calls):
        return {(each.extent.max_q, each.extent.max_kv, each.causal) for each in calls}

    run, asked = sizes(each for own in calls for each in own), sizes(_need(Ring, mask, call).calls)
    assert run <= asked
    assert {size[:2] for size in asked} == {size[:2] for size in run}


def test_a_window_keeps_to_one_rank_a_step_and_the_nearest_first():
    ring = Ring(*described((1600,), layout="dense", window=(10, 0)), 3)
    sources = [[run.peer for leg in step.borrowed for run in leg.route] for step in ring.steps[1:]]
    assert sources == [[2], [4], [], [], [], [], []]


def test_one_message_ends_a_sequence_and_begins_the_next():
    lengths = (8, 16, 32)
    (fetch,) = fetches(Mask(Layout(lengths, lengths), TO_DIAGONAL, True, 4), 3, (0, 1))
    assert fetch.route == (Run(0, 1), Run(1, 1 + 2), Run(0, 2 + 4), Run(1, 4))


@pytest.mark.parametrize(("ranks", "paired"), [(1, False), (5, False), (8, False), (4, True), (10, True)])
def test_each_rank_is_met_once_and_in_the_step_where_it_expects_to_be(ranks, paired):
    plans = [list(turns(rank, ranks, paired)) for rank in range(ranks)]
    for rank, plan in enumerate(plans):
        assert sorted(source for turn in plan for source in turn.sources) == list(range(ranks))
        for number, turn in enumerate(plan):
            takers = [other for other in range(ranks) if rank in plans[other][number].sources]
            assert list(turn.targets) == takers
            assert all(plans[taker][number].sources == turn.targets_sources for taker in takers)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.sampled_from([UNMASKED, TO_DIAGONAL, (30, 0), (None, 30)]),
    st.integers(0, 5),
    st.sampled_from([(0, 1), (2, 3), (4, 5)]),
    st.integers(0, 3),
)
def test_each_query_gets_the_keys_that_separate_calls_would_show_it(lengths, window, rank, sources, copies):
    """`copies` is the size of a dense batch, or zero for packed input."""
    rooms = tuple(length + -length % 12 for length in lengths[: 1 if copies else None])
    mask = Mask(Layout(rooms, rooms if copies else tuple(lengths)), window, not copies, 6)
    batch = range(copies or 1)
    wanted = collections.Counter(
        (item, row, piece.window, source, item, key)
        for source in sources
        for pieces in mask.against_shard(rank, source)
        for piece in pieces
        for item in batch
        for row in piece.rows
        for key in piece.keys
    )
    shown = collections.Counter()
    for pieces, shares, route in fetches(mask, rank, sources, len(batch)):
        sent = {
            source: iter([(source, item, key) for item in batch for piece in share for key in piece.keys])
            for source, share in shares.items()
        }
        arrived = iter([next(sent[peer]) for peer, tokens in route for _ in range(tokens)])
        for item in batch:
            for piece in pieces:
                keys = [next(arrived) for _ in piece.keys]
                shown.update((item, row, piece.window, *key) for row in piece.rows for key in keys)
        assert not [key for left in (arrived, *sent.values()) for key in left]
    assert shown == wanted
