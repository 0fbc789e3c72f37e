"""The host's time to post the ring's transfers, which `ring_efficiency.py` leaves out.

One NCCL rank sends small messages to itself. A line through the medians gives the cost of an exchange,
and of each send or receive in it. No time on the wire is measured.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist

from attn.parallel.peers import GroupPeers, Run

RUNS = (1, 2, 4, 8, 16)
ROUNDS = 100


def host_microseconds(peers: GroupPeers, runs: int) -> float:
    """Keys and values, each sent and received in `runs` parts."""
    route = (Run(peers.rank, 64),) * runs
    k, v = torch.randn(2, 64 * runs, 16, 128, dtype=torch.bfloat16, device="cuda")
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        peers.exchange([(k, route), (v, route)], [(k.shape, route), (v.shape, route)], k)()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU is visible, and NCCL needs one")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=0)
    assert dist.group.WORLD is not None
    times = [host_microseconds(GroupPeers(dist.group.WORLD), runs) for runs in RUNS]
    dist.destroy_process_group()
    line = statistics.linear_regression([4 * runs for runs in RUNS], times)
    print(f"{line.intercept:.0f} µs for an exchange, and {line.slope:.1f} µs for each send or receive in it")


if __name__ == "__main__":
    main()
