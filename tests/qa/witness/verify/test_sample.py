"""Every head and tile of a large call is sampled, and the screen passes no row that the bound would not."""

import random as lot
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn_qa.witness.families import FAMILIES
from attn_qa.witness.reading.reader import Reader
from attn_qa.witness.verify import blocks, reference, sample, screen
from attn_qa.witness.verify.identities import residuals
from attn_qa.witness.verify.judge import judge
from attn_qa.witness.verify.lse import lse_of_backward
from attn_qa.witness.verify.sample import Depth, Sampler
from qa.witness.verify.flash_like import fa4_backward, fa4_forward
from qa.witness.verify.test_flash import HARD_VALUES, PACKED, dense, packed
from qa.witness.verify.watching import int32, job, operator, random

CPU_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def problem_of(function, *args, **kwargs):
    reader = Reader(FAMILIES["fa4"], "m:f", function)
    return reader.read(reader.bind(args, kwargs))


def sampled(problem, seed, depth):
    return [
        (sequence, head, position)
        for batch in Sampler(problem, seed, depth).batches(problem.queries.lengths, problem.group)
        for sequence, *rows in zip(*(x.tolist() for x in (batch.sequences, *batch[2:])), strict=True)
        for position, head, is_wanted in zip(*rows, strict=True)
        if is_wanted
    ]


def ragged(*lengths):
    q, k = (torch.zeros(1, heads, 8).expand(sum(lengths), -1, -1) for heads in (6, 2))
    offsets = int32(0, *lengths).cumsum(0)
    return problem_of(fa4_forward, q, k, k, offsets, offsets)


def test_a_first_check_has_a_row_of_every_64_of_every_head_and_sequence():
    lengths = [9000, 1, 0, 65, 700, 4097]
    rows = sampled(ragged(*lengths), 5, Depth.FIRST)
    assert len(rows) == len(set(rows)) < 6 * sum(lengths) / 50
    tiles = {(s, h, row // 64) for s, length in enumerate(lengths) for h in range(6) for row in range(length)}
    assert {(sequence, head, position // 64) for sequence, head, position in rows} == tiles
    assert {(0, 0, 0), (0, 5, 8999), (5, 5, 4096)} <= set(rows)


def test_a_small_call_has_every_row_checked():
    assert len(set(sampled(ragged(100, 3, 250), 0, Depth.LATER))) == 6 * 353


def test_later_checks_take_other_rows_of_every_head_and_a_seed_repeats_them():
    problem = ragged(9000, 30, 5000)
    first, again, other = (set(sampled(problem, seed, Depth.LATER)) for seed in (1, 1, 2))
    assert first == again
    assert len(first & other) < len(first) / 4
    assert len({row[:2] for row in first}) == 18


@pytest.fixture(scope="module")
def large():
    q, k, v = random(*[(4, 8, 1024, 16)] * 3)
    return (q, k, v), getattr(torch.ops.aten, CPU_FLASH)(q, k, v, 0.0, True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [1024, 128], ids=["head", "tile"])
def test_one_head_or_tile_of_zeros_is_caught_each_time(large, rows, seed):
    inputs, (out, lse) = large
    draw, out = lot.Random(seed).randrange, out.clone()
    out[draw(4), draw(8)].split(rows)[draw(1024 // rows)].zero_()
    kernel = operator(CPU_FLASH, session=job(seed=seed))
    kernel.function = lambda *args: (out, lse)
    kernel(*inputs, 0.0, True)
    assert kernel.verdict.status == "wrong"


OPTIONS = [
    {"causal": True},
    {"window_size_left": 20, "window_size_right": 5, "softcap": 2.0},
    {"causal": True, "learnable_sink": torch.tensor([2.0, -1.0, 0.0, 4.0]), **PACKED},
]


def steps(forward, backward):
    """Each way to recompute rows: its problem, name, rows' lengths, heads for a key head, and arguments."""
    given = [lse_of_backward(backward, blocks.MEMORY)]
    return [
        (forward, "forward", forward.queries.lengths, forward.group, []),
        (backward, "query_gradients", backward.queries.lengths, backward.group, given),
        (backward, "key_gradients", backward.keys.lengths, 1, given),
    ]


def both_problems(q, k, v, dout, **options):
    out, lse, *_ = fa4_forward(q, k, v, **options)
    backward = problem_of(fa4_backward, q, k, v, out, dout, lse, **options)
    return problem_of(fa4_forward, q, k, v, **options), backward


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("values", [None, *HARD_VALUES])
def test_the_screen_has_the_references_rows_and_no_more_than_its_bound(values, dtype):
    options = lot.Random(f"{values} {dtype}").choice(OPTIONS)
    tensors = [x.to(dtype) for x in (packed() if "cu_seqlens_q" in options else dense(40, 50, batch=1))]
    if values:
        tensors = HARD_VALUES[values](*(x[None] if x.dim() == 3 else x for x in tensors))
    q, k, v, dout = (x[0] if "cu_seqlens_q" in options and x.dim() == 4 else x for x in tensors)
    for problem, step, lengths, heads, arguments in steps(*both_problems(q, k, v, dout, **options)):
        for batch in Sampler(problem, 0, Depth.EVERY_ROW).batches(lengths, heads):
            quick = getattr(screen, step)(blocks.Block(problem, batch, torch.float64, 17), *arguments)
            narrow = getattr(screen, step)(blocks.Block(problem, batch, torch.float32, 1000), *arguments)
            careful = getattr(reference, step)(blocks.Block(problem, batch, torch.float64, 1000), *arguments)
            for name, expected in careful.items():
                difference = (quick[name].exact - expected.exact).nan_to_num(0).norm(dim=-1)
                assert (difference <= expected.bound / 1000).all(), name
                has_keys = expected.exact.isfinite().all(-1) & (
                    problem.keys.lengths[batch.sequences, None] > 0
                )
                is_within = quick[name].bound <= expected.bound * (1 + 1e-6)
                assert is_within[has_keys].all(), name
                if (
                    dtype.itemsize == 2
                ):  # All that float32 passes is within the bound, its own error included.
                    farthest = (narrow[name].exact - expected.exact).norm(dim=-1) + narrow[name].bound
                    assert (farthest <= expected.bound * (1 + 1e-6))[has_keys].all(), name


@pytest.mark.parametrize("seed", range(24))
def test_skipping_what_the_window_hides_and_slicing_change_no_row(monkeypatch, seed):
    draw = lot.Random(seed)
    options = {
        f"window_size_{side}": draw.choice([None, 0, draw.randrange(40)]) for side in ("left", "right")
    }
    queries, keys = draw.randrange(1, 70), draw.randrange(1, 70)
    if seed % 3 == 0:
        options |= {
            "seqused_q": int32(queries, draw.randint(1, queries)),
            "seqused_k": int32(draw.randint(1, keys), keys),
        }
    monkeypatch.setattr(sample, "_SCORES", draw.choice([2**12, 2**21]))
    for problem, step, lengths, heads, arguments in steps(*both_problems(*dense(queries, keys), **options)):
        for batch in Sampler(problem, seed, Depth.LATER).batches(lengths, heads):
            with monkeypatch.context() as patch:
                patch.setattr(blocks, "_rectangle", lambda layout, batch: None)
                whole = getattr(screen, step)(blocks.Block(problem, batch, torch.float64, 1000), *arguments)
            with monkeypatch.context() as patch:
                patch.setattr(blocks, "_SCORES_WORTH_CUTTING", 0)
                block = blocks.Block(problem, batch, torch.float64, draw.randrange(4, 30), overhead=1)
                cut = getattr(screen, step)(block, *arguments)
            for name, expected in whole.items():
                torch.testing.assert_close(cut[name][:2], expected[:2], rtol=1e-9, atol=1e-12)


def test_only_a_large_16_bit_call_with_plain_scores_and_exact_products_is_screened_in_float32(monkeypatch):
    q = torch.zeros((), dtype=torch.bfloat16).expand(1, 4096, 8, 64)
    large = problem_of(fa4_forward, q, q, q)
    assert blocks.screening_dtype(large) == torch.float32
    small, wide = (problem_of(fa4_forward, x, x, x) for x in (q[:, :100], q.float()))
    for problem in (small, wide, replace(large, dropout=0.1), replace(large, bias=q)):
        assert blocks.screening_dtype(problem) == torch.float64
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision="bf16"))
    assert blocks.screening_dtype(large) == torch.float64


@pytest.mark.parametrize("size", [1, 2.0**-90], ids=["ordinary", "too small to be squared"])
@pytest.mark.parametrize(("spoil", "status"), [(1, "verified"), (1.03, "wrong")])
def test_a_screen_in_float32_finds_what_float64_does(monkeypatch, size, spoil, status):
    monkeypatch.setattr(blocks, "_LARGE", 0)
    q, k, v = random(*[(2, 2, 200, 16)] * 3)
    kernel = operator(CPU_FLASH, spoil=lambda result: result[0].mul_(spoil))
    with torch.autocast("cpu"):
        kernel(q, k, v * size, 0.0, True)
    assert kernel.verdict.status == status


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self.peak, self._held = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        made = [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self._held.update(each for each in made if not any(each is other for other in given))
        self.peak = max(self.peak, sum(each.nbytes() for each in self._held))
        return result


@pytest.mark.parametrize(
    ("spoil", "large"), [(1, 2**20), (1, 0), (1.5, 2**20)], ids=["screened", "in float32", "judged carefully"]
)
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [(300, 300, {"causal": True}), (1, 6000, {}), (300, 300, {"softcap": 2.0, "window_size_left": 200})],
    ids=["causal", "decoding", "softcap"],
)
def test_a_check_keeps_to_the_memory_that_it_is_given(monkeypatch, queries, keys, options, spoil, large):
    monkeypatch.setattr(blocks, "_LARGE", large)
    monkeypatch.setattr(blocks, "_SCORES_WORTH_CUTTING", large)
    q, k, v, dout = dense(queries, keys, batch=1)
    out, lse, *_ = fa4_forward(q, k, v, **options)
    gradients = dict(zip(("dq", "dk", "dv"), fa4_backward(q, k, v, out, dout, lse, **options), strict=True))
    forward = problem_of(fa4_forward, q, k, v, **options)
    backward = problem_of(fa4_backward, q, k, v, out, dout, lse, **options)
    answers = gradients | {"out": out.clone()}
    for x in answers.values():
        x[:, 120:200, 0] *= spoil  # More than a block of rows.
        x[:, 0] *= spoil
    memory, for_the_sample = 2 * 2**20, 150 * 2 * (queries + keys)
    with PeakMemory() as meter:
        judge(forward, {"out": answers.pop("out")}, 0, Depth.FIRST, memory=memory)
        judge(backward, answers, 0, Depth.FIRST, memory=memory)
        residuals(backward, answers, memory)
    assert memory / 2 < meter.peak <= memory + for_the_sample
