"""On a GPU, a missing wait or an early free shows here as a wrong number."""

from functools import partial

import pytest
import torch

from attn.parallel import lanes
from support.target import DEVICE


def stall():
    if DEVICE.type == "cuda":
        torch.cuda._sleep(5_000_000)


@pytest.mark.parametrize("slow", ["inputs", "kernels", "results"])
def test_steps_see_their_own_tensors_whichever_stream_is_behind(slow):
    def double(x):
        if slow == "kernels":
            stall()
        return 2 * x

    def launches(number):
        if slow == "inputs":
            stall()
        return [partial(double, torch.full((2**20,), number, device=DEVICE)) for _ in range(number % 3)]

    seen = []
    for number, results in lanes.overlapped(((n, launches(n)) for n in range(12)), lanes.home_stream(DEVICE)):
        if slow == "results":
            stall()
        seen += [(number, *result.aminmax()) for result in results]
    expected = [(n, 2 * n, 2 * n) for n in range(12) for _ in range(n % 3)]
    assert [tuple(map(int, each)) for each in seen] == expected


def test_nobody_else_is_handed_a_lane():
    on_gpu = DEVICE.type == "cuda"
    where = torch.accelerator.current_stream if on_gpu else lambda: None
    steps = lanes.overlapped([(n, [where]) for n in range(4)], lanes.home_stream(DEVICE))
    used = {stream.stream_id for _, (stream,) in steps if stream}
    others = {torch.Stream(DEVICE).stream_id for _ in range(64)}
    assert len(used - others) == 2 * on_gpu
