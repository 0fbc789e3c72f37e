"""A few queries over a cache, against the float64 reference."""

import dataclasses
import random

import pytest
import torch

import attn
from attn.backends.decoding import tiling
from attn.selection import dispatch
from support.cases import Case
from support.target import DEVICE

pytestmark = pytest.mark.calls("decoding")

ON_GPU = DEVICE.type == "cuda"
# The interpreter has no products in bfloat16.
STEP = Case("step", (1, 1), (150, 150), heads=(8, 2), dtype=torch.bfloat16 if ON_GPU else torch.float16)
LONG = 4200  # keys, which are split


def changed(name, **changes):
    return dataclasses.replace(STEP, name=name, **changes)


CASES = (
    STEP,
    changed("float16", dtype=torch.float16, dims=(128, 128)),
    changed("one-key", lengths_kv=(1, 1)),
    changed("ungrouped", heads=(3, 3), softmax_scale=0.3),
    changed("group-of-7", heads=(14, 2)),
    changed("group-of-24", heads=(24, 1)),
    changed("dim-8", dims=(8, 8)),
    changed("dim-96", dims=(96, 96)),
    changed("dim-256", dims=(256, 256)),
    changed("narrow-value", dims=(192, 128)),
    changed("window", window_size=(30, 10), causal=True),
    changed("softcap", softcap=2.0),
    changed("distant-softcap", softcap=1e6),
    changed("sinks", sinks=True),
    changed("split", lengths_q=(1,), lengths_kv=(LONG,), heads=(4, 1), dims=(96, 96)),
    changed("split-group-of-19", lengths_q=(1,), lengths_kv=(1100,), heads=(38, 2), dims=(256, 256)),
    changed("split-window", lengths_q=(1,), lengths_kv=(LONG,), heads=(4, 1), window_size=(3000, 0)),
    changed("cache", lengths_q=(1,) * 4, lengths_kv=(300, 0, 129, 1), layout="padded"),
    changed("cache-window", lengths_kv=(300, 20), layout="padded", window_size=(99, 0), sinks=True),
    changed("split-cache", lengths_q=(1,) * 3, lengths_kv=(LONG, 0, 70), layout="padded", heads=(4, 1)),
    changed("group-of-64", lengths_kv=(700, 300), layout="padded", heads=(64, 1), dims=(128, 128)),
    changed("group-of-71", lengths_kv=(700, 300), layout="padded", heads=(71, 1)),
    changed("queries-open", lengths_q=(3, 3)),
    changed("queries-causal", lengths_q=(4,) * 4, lengths_kv=(900, 0, 2, 129), layout="padded", causal=True),
    changed("queries-window", lengths_q=(4, 4), lengths_kv=(1500, 20), layout="padded", window_size=(640, 1)),
    changed("queries-see-one-key", lengths_q=(3, 3), window_size=(0, 0), sinks=True),
    changed("queries-of-two-tiles", lengths_q=(16,), lengths_kv=(650,), heads=(14, 2), causal=True),
    *(
        changed(f"mask-{kind}-{axes}", mask=kind, mask_axes=axes)
        for kind in ("bool", "additive", "float32")
        for axes in ("bk", "hk", "bh")
    ),
    changed("mask-window", mask="additive", mask_axes="k", window_size=(70, 0), softcap=2.0),
    changed("mask-with-lengths", lengths_kv=(150, 20), layout="padded", mask="bool", mask_axes="bk"),
)
LAYOUTS = {
    "heads-outside-tokens": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens-outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "start-of-a-longer-cache": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "off-alignment": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "every-other-element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
VISIBLE = {
    "left-padded": lambda keys, count: keys >= count * 3 // 4,
    "start-of-a-static-cache": lambda keys, count: keys < 70,
    "middle": lambda keys, count: (keys >= count // 3) & (keys <= count // 2),
    "both-ends": lambda keys, count: (keys < 3) | (keys > count - 3),
    "scattered": lambda keys, count: keys % 7 == 3,
    "one": lambda keys, count: keys == 128,
    "none": lambda keys, count: keys < 0,
}


def build(case, seed=0):
    problem = case.build(DEVICE, seed)
    return problem.as_cache() if case.layout == "padded" else problem.for_inference()


def check(problem, *inputs):
    """Twice, since only a kernel's first launch goes through Triton's own lookup."""
    inputs, arguments = inputs or problem.inputs, problem.arguments | {"backend": "triton"}
    out, lse = attn.attention(*inputs, **arguments, return_lse=True)
    problem.check((out, lse, None, None, None))
    if ON_GPU:
        assert torch.equal(attn.attention(*inputs, **arguments, return_lse=True)[0], out)
        problem.check((attn.attention(*inputs, **arguments), None, None, None, None))


def with_mask(problem, mask):
    problem.optional["attn_mask"] = problem.arguments["attn_mask"] = mask.to(DEVICE)
    return problem


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_reference(case):
    check(build(case))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    problem = build(STEP)
    check(problem, *map(LAYOUTS[layout], problem.inputs))


@pytest.mark.parametrize(
    ("size", "window"), [(1, None), (16, (99, 0)), (48, None), (256, None), (256, (400, 0))]
)
def test_pages_of_any_size(size, window):
    problem = build(
        changed("", lengths_q=(1,) * 3, lengths_kv=(600, 0, 49), layout="padded", window_size=window)
    )
    k, v, problem.arguments["block_table"] = problem.pages(size)
    check(problem, problem.q, k, v)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_queries_in_any_layout(layout):
    problem = build(changed("", lengths_q=(3, 3), causal=True))
    check(problem, *map(LAYOUTS[layout], problem.inputs))


@pytest.mark.parametrize("seed", range(24 if ON_GPU else 6))
def test_any_batch_is_shared_among_any_number_of_programs(seed, monkeypatch):
    """With more rows than programs and with fewer, so that rows end everywhere in a share."""
    chance = random.Random(seed)
    multiprocessors, batch = (1, 3, 20)[seed % 3], chance.randint(2, 9)
    monkeypatch.setattr(tiling, "multiprocessors", lambda device: multiprocessors)
    dispatch.forget()  # A plan keeps its launch.
    lengths = [chance.choice([0, 1, 128, chance.randint(2, 900)]) for _ in range(batch)]
    lengths[chance.randrange(batch)] = 1100
    queries = chance.choice([1, 4])
    case = changed("", lengths_q=(queries,) * batch, lengths_kv=tuple(lengths), layout="padded", causal=True)
    problem = build(case, seed)
    k, v = problem.k, problem.v
    if seed % 2:
        k, v, problem.arguments["block_table"] = problem.pages(16)
    check(problem, problem.q, k, v)


@pytest.mark.parametrize(
    ("multiprocessors", "mask"), [(1, None), (3, None), (5, None), (17, "float32"), (33, None)]
)
def test_a_row_is_joined_from_any_number_of_parts(multiprocessors, mask, monkeypatch):
    """Each has four programs, and so gives four parts. The parts are joined in tiles of four shapes."""
    monkeypatch.setattr(tiling, "multiprocessors", lambda device: multiprocessors)
    dispatch.forget()
    keys = (max(600, multiprocessors * 512 - 128),)
    check(
        build(
            changed(
                "", lengths_q=(1,), lengths_kv=keys, heads=(3, 1), dims=(40, 40), mask=mask, mask_axes="k"
            )
        )
    )


def test_rows_that_share_one_cache():
    problem = build(STEP)
    problem.k, problem.v = (x[:1].expand_as(x) for x in (problem.k, problem.v))
    check(problem)


@pytest.mark.parametrize("count", [300, LONG])
@pytest.mark.parametrize("visible", VISIBLE)
def test_hidden_keys_may_hold_nan(visible, count):
    seen = VISIBLE[visible](torch.arange(count), count)
    problem = with_mask(
        build(changed("", lengths_q=(1,), lengths_kv=(count,), heads=(4, 1))), seen.view(1, 1, 1, -1)
    )
    hidden = ~seen.to(DEVICE)[:, None, None]
    check(problem, problem.q, *(x.masked_fill(hidden, torch.nan) for x in (problem.k, problem.v)))


def test_the_lowest_number_hides_a_key_and_nan_does_not():
    problem = build(STEP)
    mask = torch.zeros(2, 1, 1, 150, dtype=STEP.dtype, device=DEVICE)
    mask[0], mask[1, ..., 5] = torch.finfo(STEP.dtype).min, torch.nan
    out, lse = attn.attention(*problem.inputs, attn_mask=mask, return_lse=True, backend="triton")
    assert not out[0].any()
    assert (lse[0] == -torch.inf).all()
    assert out[1].isnan().all()


@pytest.mark.parametrize("seed", range(24 if ON_GPU else 4))
def test_random_steps(seed):
    """The sizes change, and the compiled kernels stay: nothing may be kept of an earlier call's."""
    chance = random.Random(seed)
    batch, keys = chance.randint(1, 5), chance.choice([chance.randint(1, 40), chance.randint(41, 2500)])
    case = changed("", lengths_q=(1,) * batch, lengths_kv=(keys,) * batch)
    first, last = torch.tensor([sorted(chance.choices(range(keys + 1), k=2)) for _ in range(batch)]).T[
        ..., None
    ]
    seen = (torch.arange(-1, keys) >= first) & (torch.arange(-1, keys) < last)
    problem = with_mask(build(case, seed), seen.to(DEVICE)[:, None, None, 1:])  # at an odd address
    check(problem, *map(LAYOUTS[chance.choice(list(LAYOUTS))], problem.inputs))


@pytest.mark.parametrize("count", [300, 1100])
@pytest.mark.parametrize("level", [-1e9, 3e4, -1e30])
def test_a_number_that_the_whole_mask_has_in_common_changes_only_the_lse(count, level):
    problem = build(changed("", lengths_q=(1,), lengths_kv=(count,), heads=(4, 1), mask="float32"))
    mask = problem.optional["attn_mask"][:, :1] + level
    mask[..., 100:280] = -torch.inf  # so that the splits differ in their keys
    with_mask(problem, mask - level)
    _, own = attn.attention(*problem.inputs, **problem.arguments, return_lse=True, backend="triton")
    out, lse = attn.attention(*problem.inputs, attn_mask=mask, return_lse=True, backend="triton")
    problem.check((out, own, None, None, None))
    torch.testing.assert_close(lse, own + level)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("count", [4, 1100])
@pytest.mark.parametrize("element", [torch.nan, torch.inf, -torch.inf])
def test_a_query_that_is_not_finite_gives_nan(count, element):
    problem = build(changed("", lengths_q=(1,), lengths_kv=(count,), heads=(4, 1)))
    problem.k[..., 0], problem.q[0, 0, 2, 0] = 1, element
    out = attn.attention(*problem.inputs, backend="triton")
    assert out.isnan().all(-1).flatten().tolist() == [False, False, True, False]
