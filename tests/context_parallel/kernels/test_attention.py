"""Outputs, LSE and all three gradients across ranks, against the reference on whole sequences."""

import pytest

from context_parallel.trials import (
    STRATEGIES,
    WORLDS,
    always_paired,
    attend,
    check,
    common_cases,
    judge,
    label,
    served,
)

TRIALS = [
    (size, strategy, backend, case)
    for size in WORLDS
    for strategy in (*STRATEGIES, *["ring-2d"] * (size == 4))
    for backend, case in served(common_cases(size))
]


@pytest.mark.parametrize(("size", "strategy", "backend", "case"), TRIALS, ids=label)
def test_matches_one_process(worlds, size, strategy, backend, case):
    check(worlds[size], backend, strategy, case)


def attend_in_pairs(backend, case):
    with always_paired():
        return attend(backend, "ring", case)


SEVERAL = [case for case in common_cases(4) if len(case.lengths_q) > 1 and not case.window_size]


@pytest.mark.parametrize(("backend", "case"), served(SEVERAL), ids=label)
def test_two_ranks_keys_in_one_call_match_one_process(worlds, backend, case):
    shards, calls = zip(*worlds[4].run(attend_in_pairs, backend, case), strict=True)
    assert calls[-1] == {(backend, "forward"): 3, (backend, "backward"): 3}
    judge(case, shards)
