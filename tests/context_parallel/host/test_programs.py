"""The example, the benchmark and the fused merge, each run as its own program."""

import json
import os
import re
import subprocess
import sys

import pytest

from context_parallel.ranks import TESTS

EXAMPLE = [TESTS.parent / "examples" / "train_context_parallel.py", "--steps", "12"]


def python(*arguments, **variables):
    """On a timeout, SIGTERM lets torchrun end its ranks."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = ["timeout", "--kill-after=40", "300", sys.executable, *arguments]
    finished = subprocess.run(command, cwd=TESTS, env=variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_example_has_the_losses_of_one_process_under_torchrun():
    alone = losses(python(*EXAMPLE))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    shared = losses(python(*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *EXAMPLE))
    assert len(alone) == 12
    assert alone[-1] < 0.9 * alone[0]
    assert shared == pytest.approx(alone, abs=1e-4)


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    file = tmp_path_factory.mktemp("ring") / "figures.json"
    sizes = ["--tokens=64", "--heads=2", "--dim=64", "--repeats=1", "--memory-ranks", "64", "128"]
    sizes += ["--documents", "3", "1"]
    python(TESTS.parent / "benchmarks" / "ring_efficiency.py", "--device=cpu", *sizes, f"--json={file}")
    return json.loads(file.read_text())


@pytest.mark.parametrize(("layout", "runs"), [("dense", {7 + 7}), ("packed", {10 + 7, 10 + 13})])
def test_the_benchmark_replays_every_rank(figures, layout, runs):
    timed = figures[layout]
    assert (figures["version"], len(timed["rank_ms"]), timed["breakdown"]["blocks"]) == (1, 8, 5)
    # Runs of keys, borrowed and lent, travel three times, and so do values. A second document cuts one
    # rank's keys in two in each pair.
    assert set(timed["rank_messages"]) == {3 * 2 * count for count in runs}
    assert timed["lengths"] == {"dense": None, "packed": [384, 128]}[layout]
    assert timed["efficiency"] == pytest.approx(timed["unsharded_ms"] / 8 / max(timed["rank_ms"]))


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_a_ranks_memory_does_not_grow_with_the_ring(figures, layout):
    """The sequences are twice as long on 128 ranks as on 64. Peaks cover forward and backward."""
    first, second = (row["shards"] for row in figures[layout]["memory"])
    assert first > 4 / 3, "the output and the gradients alone take that much"
    assert second < 1.01 * first


def test_the_fused_merge_in_tritons_interpreter():
    assert "checked" in python("-m", "context_parallel.interpreted", TRITON_INTERPRET="1")
