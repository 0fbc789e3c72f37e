import pytest
import torch

from attention.parallel import merging
from attn.parallel import merge
from support.target import DEVICE


def test_parts_without_keys():
    merging.check_parts_without_keys(DEVICE)


@pytest.mark.parametrize("count", [2, merge.DEPTH, 2 * merge.DEPTH + 1])
@pytest.mark.parametrize("shape", [(37, 3, 64), (2, 50, 2, 64)], ids=["packed", "dense"])
def test_parts_are_combined_in_float32(shape, count, monkeypatch):
    if DEVICE.type == "cuda":  # a fall back from the fused kernel would pass unseen
        monkeypatch.setattr(merge, "fold_in_torch", None)
    merging.check_many_parts(shape, count, torch.bfloat16, DEVICE)


def test_a_few_rows_are_folded_in_place():
    assert (merge.fused_kernels(torch.bfloat16, DEVICE) is not None) == (DEVICE.type == "cuda")
    merging.check_scatter(40, (64, 32), torch.bfloat16, DEVICE)
