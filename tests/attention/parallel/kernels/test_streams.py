"""On a GPU, a missing wait or an early free shows here as a wrong number."""

from functools import partial

import pytest
import torch

from attn.parallel.streams import SideStream, overlapped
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
    streams = [SideStream(DEVICE, number) for number in range(2)]
    for number, results in overlapped(((n, launches(n)) for n in range(12)), streams):
        if slow == "results":
            stall()
        seen += [(number, *result.aminmax()) for result in results]
    expected = [(n, 2 * n, 2 * n) for n in range(12) for _ in range(n % 3)]
    assert [tuple(map(int, each)) for each in seen] == expected


def test_steps_take_turns_on_the_same_two_streams():
    on_gpu = DEVICE.type == "cuda"
    where = torch.accelerator.current_stream if on_gpu else lambda: None
    used = []
    for _ in range(2):
        streams = [SideStream(DEVICE, number) for number in range(2)]
        used += [stream for _, (stream,) in overlapped([(n, [where]) for n in range(2)], streams)]
    used = [stream and stream.stream_id for stream in (*used, where())]
    assert used[:2] == used[2:4]
    assert len(set(used)) == (3 if where() else 1)
