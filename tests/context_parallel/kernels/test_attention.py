"""Outputs, LSE and all three gradients across ranks, against the reference on whole sequences."""

import pytest

from context_parallel.trials import (
    STRATEGIES,
    WORLDS,
    attend,
    check,
    common_cases,
    label,
    served,
)
from support.serving import require_kernel

TRIALS = [
    (size, strategy, backend, case)
    for size in WORLDS
    for strategy in (*STRATEGIES, *["ring-2d"] * (size == 4))
    for backend, case in served(common_cases(size))
]


@pytest.mark.parametrize(("size", "strategy", "backend", "case"), TRIALS, ids=label)
def test_matches_one_process(request, worlds, size, strategy, backend, case):
    require_kernel(request.node, backend, case)
    check(worlds[size], backend, strategy, case)


CALLS = {"full": 3, "causal": 3, "packed-causal": 3, "packed-many": 4}


@pytest.mark.parametrize(
    ("backend", "case"), served([case for case in common_cases(4) if case.name in CALLS]), ids=label
)
def test_the_cases_cover_the_ring_with_and_without_pairs(request, worlds, backend, case):
    require_kernel(request.node, backend, case)
    for _, calls in worlds[4].run(attend, backend, "ring", case):
        assert calls == {(backend, "forward"): CALLS[case.name], (backend, "backward"): CALLS[case.name]}
