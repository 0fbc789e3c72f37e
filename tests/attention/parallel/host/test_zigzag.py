"""The planner's arithmetic, against a mask built one pair of tokens at a time."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention.parallel.trials import positions
from attn.parallel.masks import FROM_DIAGONAL, TO_DIAGONAL, UNMASKED, Rectangle, ZigzagMask
from attn.parallel.zigzag import Zigzag

SIDES = st.none() | st.just(0) | st.integers(0, 45)


def seen(rows, keys, window):
    left, right = window
    ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows)
    return (ahead >= (-999 if left is None else -left)) & (ahead <= (999 if right is None else right))


def covered(calls, mask, row_tokens, key_tokens):
    """How often each pair of real tokens is computed. Checks what kernels ask of each call on the way."""
    total = sum(mask.layout.lengths)
    times = torch.zeros(total, total, dtype=torch.int64)
    for rectangles in calls:
        (window,) = {rectangle.window for rectangle in rectangles}
        assert all(side is None or side >= 0 for side in window)
        assert (
            window in (mask.window, UNMASKED, FROM_DIAGONAL, TO_DIAGONAL)
            if mask.packed
            else len(rectangles) == 1
        )
        for side in (0, 1):
            used = [place for rectangle in rectangles for place in rectangle[side]]
            assert len(used) == len(set(used))
        for rectangle in rectangles:
            rows = torch.tensor([row_tokens[place] for place in rectangle.rows])
            keys = torch.tensor([key_tokens[place] for place in rectangle.keys])
            assert min(rows.min(), keys.min()) >= 0, "padding reached a kernel"
            visible = seen(len(rows), len(keys), window)
            assert visible.any(0).all(), "a hidden key was sent"
            assert visible.any(1).all(), "a query sees nothing"
            times[rows[:, None], keys] += visible
    return times


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), SIDES, SIDES, st.integers(2, 5), st.booleans())
def test_every_visible_pair_is_computed_once_and_no_other(lengths, left, right, ranks, packed):
    widths = tuple(length + -length % (2 * ranks) for length in lengths[: None if packed else 1])
    lengths = tuple(lengths) if packed else widths
    mask = ZigzagMask(Zigzag(widths, lengths), (left, right), packed, ranks)
    wanted = torch.block_diag(*(seen(length, length, mask.window).long() for length in lengths))
    held, size = positions(lengths, ranks), sum(widths) // ranks
    shards = [held[rank * size : (rank + 1) * size] for rank in range(ranks)]
    ring = sum(
        covered(mask.against_shard(rank, source), mask, shards[rank], shards[source])
        for rank, source in itertools.product(range(ranks), repeat=2)
    )
    gathered = sum(
        covered(mask.against_whole(rank), mask, shards[rank], range(len(wanted))) for rank in range(ranks)
    )
    assert torch.equal(ring, wanted)
    assert torch.equal(gathered, wanted)


@pytest.mark.parametrize(("lengths", "packed"), [((64,), False), ((64, 16, 0, 160), True)])
def test_a_causal_ring_is_balanced_with_one_call_a_step(lengths, packed):
    mask = ZigzagMask(Zigzag(lengths, lengths), TO_DIAGONAL, packed, 8)
    work = set()
    for rank in range(8):
        steps = [mask.against_shard(rank, source) for source in range(8)]
        assert [len(calls) for calls in steps] == [1] * 8
        work.add(
            sum(seen(len(p.rows), len(p.keys), p.window).sum().item() for (call,) in steps for p in call)
        )
    assert work == {sum(length * (length + 1) // 2 for length in lengths) // 8}


def test_a_short_window_needs_only_the_edges_of_its_neighbours():
    mask = ZigzagMask(Zigzag((1600,), (1600,)), (10, 0), False, 8)
    needed = {
        source: calls for source in range(8) if source != 3 and (calls := mask.against_shard(3, source))
    }
    assert needed == {
        2: [[Rectangle(range(10), range(90, 100), FROM_DIAGONAL)]],
        4: [[Rectangle(range(100, 110), range(190, 200), FROM_DIAGONAL)]],
    }
