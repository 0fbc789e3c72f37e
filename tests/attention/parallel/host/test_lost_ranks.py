"""A rank that dies or hangs fails its test in time, leaves nothing behind, and spares the next test."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import attn
from attention.parallel.ranks import RankFailure, Ranks


def attend(fault=None):
    if fault == "dies" and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hangs" and dist.get_rank() == 1:
        time.sleep(3600)
    x = torch.ones(1, 4, 1, 8)
    return attn.attention(x, x, x, cp=attn.ContextParallel()).mean().item()


def start_a_child():
    return os.getpid(), subprocess.Popen(["sleep", "3600"]).pid


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def test_lost_ranks():
    ranks = Ranks(2)
    try:
        for fault, timeout, message in (
            ("dies", None, "rank 1 of 2 died with status -9"),
            ("hangs", 1, "rank 1 of 2 did not answer"),
        ):
            assert ranks.run(attend) == [1.0, 1.0]
            pids = [pid for pair in ranks.run(start_a_child) for pid in pair]
            assert all(map(is_running, pids))
            with pytest.raises(RankFailure, match=message):
                ranks.run(attend, fault, timeout=timeout)
            deadline = time.monotonic() + 30
            while any(map(is_running, pids)):
                assert time.monotonic() < deadline, "a process was left behind"
                time.sleep(0.05)
    finally:
        ranks.stop()
