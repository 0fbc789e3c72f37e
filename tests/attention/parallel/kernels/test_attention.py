"""Outputs, LSE and all three gradients across ranks, against the reference on whole sequences."""

import pytest

from attention.parallel.trials import (
    STRATEGIES,
    WORLDS,
    check,
    common_cases,
    label,
    served,
    suits,
)
from support.serving import require_kernel

TRIALS = [
    (size, strategy, backend, case)
    for size in WORLDS
    for strategy in (*STRATEGIES, *["ring-2d"] * (size == 4))
    for backend, case in served(common_cases(size))
    if suits(strategy, case)
]


@pytest.mark.parametrize(("size", "strategy", "backend", "case"), TRIALS, ids=label)
def test_matches_one_process(request, worlds, size, strategy, backend, case):
    require_kernel(request.node, backend, case)
    check(worlds[size], backend, strategy, case)
