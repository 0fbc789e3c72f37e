"""Play the last rank of each world in this process, over a process group that moves no data."""

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from attention.parallel import trials
from attention.parallel.ranks import Ranks
from rehearsal.fake_cuda import NeedsGpu


def install():
    Ranks.start = Ranks.stop = lambda ranks: None
    Ranks.run = _run
    dist.all_gather_into_tensor = _all_alike


def _run(ranks, function, *arguments, timeout=None):
    if dist.is_initialized() and dist.get_world_size() != ranks.size:
        dist.destroy_process_group()
        trials.mesh.cache_clear()
        trials.parallel.cache_clear()
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=ranks.size - 1, world_size=ranks.size)
    function(*arguments)
    raise NeedsGpu  # The test would now compare every rank's answer.


def _all_alike(gathered, own, group=None):
    """So that the ranks agree on a backend."""
    gathered.view(-1, own.numel()).copy_(own.view(1, -1))
