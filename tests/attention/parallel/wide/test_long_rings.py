"""More ranks than the other tests start: processes if each can have a GPU, and else threads."""

import pytest
import torch

import attn
from attention.parallel import threads
from attention.parallel.ranks import Ranks
from attention.parallel.trials import LONG, MIXED, UNEVEN, WINDOW, check, judge, label, run_sharded, suits
from support.cases import Case
from support.serving import kernel_marks
from support.target import BACKENDS, DEVICE

pytestmark = kernel_marks(BACKENDS[0])

DIVISIBLE = LONG + -LONG % 48
CASES = [
    Case("causal", (DIVISIBLE,) * 3, heads=(4, 2), causal=True),
    Case("uneven-causal", MIXED, layout="packed", causal=True),
    Case("uneven-full", UNEVEN, layout="packed"),
    Case("uneven-window", UNEVEN, layout="packed", window_size=(WINDOW, 0)),
]
TRIALS = [(strategy, case) for strategy in ("ring", "documents") for case in CASES if suits(strategy, case)]


@pytest.fixture(scope="module")
def processes():
    """For 8 ranks, if there are that many GPUs."""
    gpus = torch.cuda.device_count() if DEVICE.type == "cuda" else 0
    ranks = Ranks(8, gpus)
    yield {8: ranks} if gpus >= 8 else {}
    ranks.stop()


@pytest.mark.parametrize(("strategy", "case"), TRIALS, ids=label)
@pytest.mark.parametrize("size", [6, 8])
def test_matches_one_process(processes, size, strategy, case):
    def run(peers):
        return run_sharded(attn.ContextParallel(peers, strategy, pad=True), case, backend=BACKENDS[0])

    if size in processes:
        check(processes[size], BACKENDS[0], strategy, case)
    else:
        judge(case, threads.run(size, run), strategy)
