"""More masks, shapes and kinds of padding than every suite has time for."""

import functools

import pytest
import torch

from attention.parallel.trials import (
    EVEN,
    LONG,
    STRATEGIES,
    UNEVEN,
    WINDOW,
    WORLDS,
    check,
    judge,
    label,
    parallel,
    run_sharded,
    served,
    suits,
)
from support.cases import Case
from support.serving import require_kernel
from support.target import DEVICE


def cases(size):
    case = functools.partial(Case, heads=(size, size))
    packed = functools.partial(case, layout="packed")
    yield case("window", (LONG, LONG), causal=True, window_size=(WINDOW, -1))
    yield case("window-two-sided", (LONG,), window_size=(3, LONG // 2))
    yield case("window-open-right", (LONG,), window_size=(WINDOW, -1))
    yield case("gqa", (LONG,), heads=(4 * size, size), dims=(128, 128), causal=True, softmax_scale=0.05)
    yield case("deterministic", (LONG,), causal=True, deterministic=True)
    yield case("right-padded", (LONG - 2, 0, 13), layout="padded")
    yield packed("packed-softcap", EVEN, softcap=2.0)
    yield packed("uneven-causal", UNEVEN, causal=True)
    yield packed("uneven-window-two-sided", UNEVEN, window_size=(WINDOW, 5))
    if DEVICE.type == "cpu":  # FlashAttention has 16 bits only, and a build may have bfloat16 only
        yield case("sinks", (LONG,), heads=(2 * size, size), causal=True, sinks=True)
        yield case("float16", (LONG,), causal=True, dtype=torch.float16)
        yield packed("uneven-float32", UNEVEN, window_size=(7, WINDOW), dtype=torch.float32)
        yield packed("uneven-float64", UNEVEN, causal=True, dtype=torch.float64)


TRIALS = [
    (size, strategy, backend, case)
    for size in WORLDS
    for strategy in (*STRATEGIES, *["ring-2d", "all_gather-2d"] * (size == 4))
    for each in cases(size)
    for backend, case in served([each])[:1]
    if suits(strategy, case)
]


@pytest.mark.parametrize(("size", "strategy", "backend", "case"), TRIALS, ids=label)
def test_matches_one_process(request, worlds, size, strategy, backend, case):
    require_kernel(request.node, backend, case)
    check(worlds[size], backend, strategy, case)


def attend_to_documents(backend, case):
    return run_sharded(parallel("documents"), case, backend=backend)


@pytest.mark.parametrize(
    ("backend", "case"), served([Case("few", (3,), layout="packed", causal=True)])[:1], ids=label
)
def test_a_rank_may_hold_no_token(request, worlds, backend, case):
    require_kernel(request.node, backend, case)
    results = worlds[4].run(attend_to_documents, backend, case)
    assert sorted(len(out) for out, *_ in results) == [0, 1, 1, 1]
    judge(case, results, "documents")
