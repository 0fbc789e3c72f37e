"""Where kernels take a diverged query for one that sees no key."""

import pytest
import torch

import attn
from attn.parallel.peers import Peers
from support import stand_ins


@pytest.mark.parametrize("backend", ["sdpa", "math"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [4, 70])
@pytest.mark.parametrize("element", [torch.inf, 1e30], ids=["infinite", "overflowing"])
def test_scores_that_are_all_minus_infinity_give_nan_on_a_cpu(backend, dtype, length, element):
    q, k = torch.ones(1, length, 1, 8, dtype=dtype), torch.full((1, length, 1, 8), -1e10, dtype=dtype)
    q[0, 1] = element
    for mask in (None, torch.ones(length, dtype=torch.bool)):
        out = attn.attention(q, k, k, attn_mask=mask, backend=backend)
        assert out.isnan().all(-1).flatten().nonzero().tolist() == [[1]]


@pytest.fixture
def like_flash(cpu_site, monkeypatch):
    """FA3, which gives a NaN query an LSE of -inf, and zeros for output where it splits the keys."""
    kernel = stand_ins.kernel

    def hiding(distribution, release, name, arguments):
        out, lse, *rest = kernel(distribution, release, name, arguments)
        splits = arguments["num_splits"] not in (..., 1)
        return out.nan_to_num(0) if splits else out, lse.nan_to_num(-torch.inf), *rest

    monkeypatch.setattr(stand_ins, "kernel", hiding)
    cpu_site.fa3()
    q = torch.randn(1, 8, 2, 64, dtype=torch.bfloat16)
    q[0, 5, 1, 0] = torch.nan
    return q, torch.randn_like(q)


def test_split_keys_do_not_hide_a_nan_query(like_flash):
    q, k = like_flash
    assert attn.attention(q, k, k, num_splits=2, backend="fa3").isnan().all(-1).nonzero().tolist() == [
        [0, 5, 1]
    ]


class Alike(Peers):
    """The last of two ranks that hold the same tensors."""

    rank, size = 1, 2

    def gather(self, x):
        return x.expand(2, *x.shape)

    def post(self, sends, receives):
        for (_, sent), (_, buffer) in zip(sends, receives, strict=True):
            buffer.copy_(sent)
        return []


def test_merging_blocks_does_not_hide_a_nan_query(like_flash):
    q, k = like_flash
    out = attn.attention(q, k, k, cp=attn.ContextParallel(Alike()), backend="fa3")
    assert out.isnan().all(-1).nonzero().tolist() == [[0, 5, 1]]
