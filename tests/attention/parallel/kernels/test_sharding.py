import pytest
import torch

from attention.parallel.trials import WORLDS, dealt, parallel, positions
from support.target import DEVICE

MESHES = [*((size, "ring") for size in WORLDS), (4, "ring-2d")]


def round_trips(strategy):
    cp = parallel(strategy, pad=True)
    ids = torch.arange(48, device=DEVICE)
    packed = {"cu_seqlens": torch.tensor([0, 7, 7, 31, 48], device=DEVICE)}
    for x, arguments in (
        (ids.view(2, 24), {}),
        (ids.view(2, 24) % 3 == 0, {}),
        (ids.view(1, 2, 24, 1).bfloat16(), {"seq_dim": -2}),
        (ids.view(2, 24).T.short(), {"seq_dim": 0}),
        (ids[:0].view(2, 0), {}),
        (ids, packed),
        (ids.to(torch.uint16), packed),
        (ids.to(torch.uint64), packed),
        (ids.to(torch.float8_e4m3fn), packed),
        (ids.expand(3, 48), {**packed, "seq_dim": 1}),
    ):
        back = cp.unshard(cp.shard(x, **arguments), **arguments)
        assert back.dtype == x.dtype
        assert torch.equal(back.double(), x.double())
    unsigned = cp.shard(ids.to(torch.uint16), **packed, fill=65535).long()
    assert torch.equal(unsigned, cp.shard(ids, **packed, fill=65535))
    return cp.rank, cp.shard(ids[None])[0].tolist(), cp.shard(ids, **packed, fill=-1).tolist()


@pytest.mark.parametrize(("size", "strategy"), MESHES)
def test_shards_are_zigzag_and_unshard_undoes_them(worlds, size, strategy):
    ranks, dense, packed = zip(*worlds[size].run(round_trips, strategy), strict=True)
    assert list(ranks) == list(range(size))
    assert [token for shard in dense for token in shard] == positions([48], size)
    assert [token for shard in packed for token in shard] == positions([7, 0, 24, 17], size)


@pytest.mark.parametrize("size", WORLDS)
def test_documents_are_dealt_out_without_padding(worlds, size):
    _, dense, packed = zip(*worlds[size].run(round_trips, "documents"), strict=True)
    assert [token for shard in dense for token in shard] == positions([48], size)
    assert list(packed) == dealt([7, 0, 24, 17], size)


def gradient(strategy):
    cp, offsets = parallel(strategy, pad=True), [0, 5, 18]
    x = torch.arange(18.0, device=DEVICE, requires_grad=True)
    with torch.inference_mode():  # what this caches must serve training too
        cp.shard(x, offsets)
    whole = cp.unshard(cp.shard(x, offsets).square(), offsets)
    (whole * (cp.rank + 1)).sum().backward()
    return x.grad.cpu()


@pytest.mark.parametrize(("size", "strategy"), [*MESHES, (4, "documents")])
def test_gradients_are_those_of_all_ranks_losses_together(worlds, size, strategy):
    gradients = worlds[size].run(gradient, strategy)
    assert torch.equal(sum(gradients), 2 * torch.arange(18.0) * sum(range(1, size + 1)))
    assert (torch.stack(gradients) != 0).sum(0).max() == 1
