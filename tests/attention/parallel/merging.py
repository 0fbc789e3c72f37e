"""Checks of the float32 merge, for whichever fold a device uses."""

import itertools
import math

import torch

from attn.parallel.blocks import Selection
from attn.parallel.merge import Total
from attn.parallel.scatter import Scatter

INF = math.inf


def merge_two(first_lse, second_lse, device):
    """A part without keys may hold anything as its output."""
    everything = Selection([range(1)], 1, device)
    total = Total((1, 1, 64), torch.empty(0, dtype=torch.bfloat16, device=device))
    for value, lse in ((3.0, first_lse), (5.0, second_lse)):
        out = torch.full((1, 1, 64), math.nan if math.isinf(lse) else value, dtype=torch.bfloat16)
        total.add(everything, out.to(device), torch.full((1, 1), lse, device=device))
    out, lse = total.merged()
    return set(out.flatten().tolist()), lse.item()


def check_parts_without_keys(device):
    """+inf is FA2's mark for no keys."""
    for blind in itertools.product((-INF, INF), repeat=2):
        assert merge_two(*blind, device) == ({0.0}, -INF)
    for blind in (-INF, INF):
        assert merge_two(blind, 0.7, device) == ({5.0}, torch.tensor(0.7).item())
        assert merge_two(0.7, blind, device) == ({3.0}, torch.tensor(0.7).item())


def check_many_parts(shape, count, dtype, device):
    """Parts over scattered tokens, with LSEs far beyond the range of exp. No part has the last token."""
    generator = torch.Generator().manual_seed(count)
    tokens = shape[-3]
    spans = ([range(tokens - 1)], [range(2, 9)], [range(11, tokens - 1), range(3, 5)])
    like = torch.empty(0, dtype=dtype, device=device)
    merged, summed = Total(shape, like), Total(shape, like)
    values = torch.zeros(count, *shape, dtype=torch.float64)
    lses = torch.full((count, *shape[:-1]), -INF, dtype=torch.float64)
    for number in range(count):
        where = Selection(spans[number % 3], tokens, device)
        rows = [row for span in spans[number % 3] for row in span]
        part = torch.randn(where.shape_in(values[0]), generator=generator).to(dtype)
        lse = torch.randn(part.shape[:-1], generator=generator) + 200 * (torch.tensor(rows)[:, None] % 3 - 1)
        values[number, ..., rows, :, :], lses[number, ..., rows, :] = part.double(), lse.double()
        merged.add(where, part.to(device), lse.to(device).mT)
        summed.add(where, part.to(device))
    out, lse = merged.merged()
    # One rounding to the dtype. An LSE near 200 is itself good to 1.5e-5 in float32.
    close = {"rtol": torch.finfo(dtype).eps / 2, "atol": 1e-4}
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    exact = (lses.softmax(0).nan_to_num(0)[..., None] * values).sum(0)
    torch.testing.assert_close(out.cpu().double(), exact, **close)
    torch.testing.assert_close(lse.cpu().double().mT, lses.logsumexp(0), rtol=0, atol=1e-4)
    torch.testing.assert_close(summed.sum().cpu().double(), values.sum(0), **close)


def check_scatter(heads, dims, dtype, device):
    """Tokens 3 to 29 get no rows, one, two or three, and the others must stay as they are."""
    generator = torch.Generator().manual_seed(heads)
    spans = [range(9, 30), range(3, 5), range(7, 12), range(11, 13), range(29, 30)]
    tokens = torch.tensor([token for span in spans for token in span])
    scatter = Scatter(spans, dtype, device)
    close = {"rtol": torch.finfo(dtype).eps / 2, "atol": 1e-4}
    pairs = [
        [torch.randn(n, heads, dim, generator=generator).to(dtype) for n in (37, len(tokens))] for dim in dims
    ]
    for some in (pairs, pairs[:1]) * 2:  # a GPU launches the second time in another way
        given = [[x.to(device, copy=True) for x in pair] for pair in some]
        scatter.add_(*given)
        for (x, rows), (summed, _) in zip(some, given, strict=True):
            torch.testing.assert_close(
                summed.cpu().double(), x.double().index_add(0, tokens, rows.double()), **close
            )

    own, rows = pairs[0]
    base = 200.0 * (torch.arange(37) % 3 - 1)
    lse, rows_lse = (torch.randn(heads, len(x), generator=generator) + x for x in (base, base[tokens]))
    weight, weights = (
        (lse - base).double().exp().T[..., None],
        (rows_lse - base[tokens]).double().exp().T[..., None],
    )
    total = weight.index_add(0, tokens, weights)
    exact = (own * weight).index_add(0, tokens, rows * weights) / total
    for _ in range(2):
        out, merged = own.to(device, copy=True), lse.to(device, copy=True)
        scatter.merge_(out, merged, rows.to(device), rows_lse.to(device))
        torch.testing.assert_close(out.cpu().double(), exact, **close)
        torch.testing.assert_close(merged.cpu().double(), total[..., 0].T.log() + base, rtol=0, atol=1e-4)
