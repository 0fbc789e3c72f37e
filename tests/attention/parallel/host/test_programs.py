"""The example and the fused merge, each run as its own program."""

import os
import re
import subprocess
import sys

import pytest

from attention.parallel.ranks import TESTS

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


def test_the_fused_merge_in_tritons_interpreter():
    assert "checked" in python("-m", "attention.parallel.interpreted", TRITON_INTERPRET="1")
