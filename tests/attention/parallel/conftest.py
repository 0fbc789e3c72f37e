import pytest
import torch

from attention.parallel.ranks import Ranks
from attention.parallel.trials import WORLDS
from support.target import DEVICE


@pytest.fixture(scope="session")
def worlds():
    """The ranks of each world size, started once and side by side."""
    gpus = torch.cuda.device_count() if DEVICE.type == "cuda" else 0
    assert gpus or DEVICE.type == "cpu", "ATTN_TEST_DEVICE is cuda, but no GPU is visible"
    started = {size: Ranks(size, gpus) for size in WORLDS}
    try:
        for ranks in started.values():
            ranks.start()
        yield started
    finally:
        for ranks in started.values():
            ranks.stop()
