"""The small kernels around another library's call."""

import pytest
import torch

from attn.backends import guards
from support.target import DEVICE


@pytest.mark.parametrize("page_size", [0, 1])
def test_the_check_of_rows_fills_in_their_numbers_and_zeros(page_size):
    used = torch.tensor([2500, 0, 7], dtype=torch.int32, device=DEVICE)
    table = used.new_zeros(3, 2500) if page_size else None
    around = used.new_full((4, 3), -1)
    guards.check_rows(used, 2500, table, 1, page_size, around[1:3])
    assert around.tolist() == [[-1] * 3, [0, 1, 2], [0] * 3, [-1] * 3]


@pytest.mark.parametrize(("dim_qk", "dim_v"), [(128, 128), (96, 96), (192, 128), (64, 256)])
@pytest.mark.parametrize("rows", [(3, 5), (15,)], ids=["dense", "packed"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_only_the_queries_that_are_not_finite_get_nan(rows, dim_qk, dim_v):
    fused = torch.full((*rows, 3, 7, 256), torch.nan, dtype=torch.float16, device=DEVICE)
    q = fused[..., 1, :, :dim_qk].fill_(60000)
    first, last = (0,) * len(rows), (-1,) * len(rows)
    q[*first, 2, 0], q[*last, 0, 9], q[*last, 6, -1] = torch.nan, torch.inf, -torch.inf
    out = q.new_ones(*rows, 7, dim_v)
    expected = out.where(q.isfinite().all(-1, keepdim=True), torch.nan)
    guards.mark_nan_queries_(out, q)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
