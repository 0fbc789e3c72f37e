"""Run a case on ranks, and judge what they return against the reference on whole sequences."""

import collections
import contextlib
import functools
import itertools
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import attn
from attn.execution import kernels
from attn.parallel.balancer import balance
from support import reference
from support.cases import Case
from support.target import BACKENDS, DEVICE

WORLDS = (2, 4) if DEVICE.type == "cuda" else (2, 3, 4)
ZIGZAG = ("ring", "all_gather", "all_to_all")
STRATEGIES = (*ZIGZAG, "documents")
# Both split over every world. On a GPU, the smallest chunk still fills more than one of a kernel's tiles.
LONG = 1104 if DEVICE.type == "cuda" else 72
EVEN = (LONG, 24, 0, 48)
UNEVEN = (LONG - 1, 1, 0, 29, 7)
MIXED = (LONG // 2, 3, LONG - 1, 0, 29, LONG // 3)  # several are cut when they are dealt out
WINDOW = LONG * 5 // 32  # more than a chunk on four ranks, less on two


def common_cases(size):
    """What every suite runs. They share few configurations, since FA4 compiles each."""
    case = functools.partial(Case, heads=(2 * size, size))
    return [
        case("full", (LONG, LONG)),
        case("causal", (LONG, LONG), causal=True),
        *[case("packed-full", EVEN, layout="packed")] * (size == 2),
        case("packed-causal", EVEN, layout="packed", causal=True),
        case("uneven-sinks", MIXED, layout="packed", causal=True, sinks=True),
        case("packed-window", EVEN, layout="packed", causal=True, window_size=(WINDOW, -1)),
        case("uneven-full", UNEVEN, layout="packed"),
        case("softcap", (LONG,), heads=(size, size), dims=(128, 128), causal=True, softcap=2.0),
    ]


def suits(strategy, case):
    """On dense input, "documents" is the ring."""
    return strategy != "documents" or case.layout == "packed"


def served(cases):
    """Each case with each of the suite's backends. PyTorch's fused kernels have no softcap."""
    return [(name, case) for name in BACKENDS for case in cases if not (name == "sdpa" and case.softcap)]


def check(ranks, backend, strategy, case):
    """`strategy` may end in "-2d", for a mesh with two ranks in each all-to-all."""
    answers = ranks.run(attend, backend, strategy, case)
    for rank, (_, calls) in enumerate(answers):
        assert set(calls) == {(backend, "forward"), (backend, "backward")}, f"rank {rank} ran {calls}"
    judge(case, [shards for shards, _ in answers], strategy)


def judge(case, results, strategy="ring"):
    problem = case.build(DEVICE)
    packed = case.layout == "packed"
    if packed and strategy == "documents":
        held = [token for shard in dealt(case.lengths_q, len(results)) for token in shard]
        assert sorted(held) == list(range(sum(case.lengths_q)))
    else:
        held = positions(case.lengths_q if packed else problem.q.shape[1:2], len(results))
    held = torch.tensor(held, dtype=torch.int64)

    def whole(name, shards):
        dim = -1 if name == "lse" else -3
        joined = torch.cat(shards, dim).movedim(dim, 0)
        assert (joined[held < 0] == (-math.inf if name == "lse" else 0)).all(), f"{name} is wrong in padding"
        return joined[held >= 0][held[held >= 0].argsort()].movedim(0, dim).to(DEVICE)

    by_name = list(zip(*results, strict=True))
    of_sinks = (sum(shares).to(DEVICE) for shares in by_name[5:])
    problem.check([*map(whole, reference.Result._fields, by_name), *of_sinks])


def dealt(lengths, size):
    """Each rank's tokens under "documents"."""
    starts = [0, *itertools.accumulate(lengths)]
    return [
        [starts[document] + i for document, start, stop in shard for i in range(start, stop)]
        for shard in balance(tuple(lengths), size)
    ]


def positions(lengths, size):
    """The tokens of all ranks' shards, end to end, with -1 for padding. Written apart from attn."""
    held = []
    for rank in range(size):
        for start, length in reference.packed_spans(lengths):
            chunk = math.ceil(length / (2 * size))
            for number in (rank, 2 * size - 1 - rank):
                held += [start + i if i < length else -1 for i in range(number * chunk, (number + 1) * chunk)]
    return held


@functools.cache
def mesh():
    return init_device_mesh(DEVICE.type, (dist.get_world_size() // 2, 2))


@functools.cache
def parallel(strategy, pad=False):
    group = mesh() if strategy.endswith("-2d") else dist.group.WORLD
    return attn.ContextParallel(group, strategy.removesuffix("-2d"), pad=pad)


def attend(backend, strategy, case):
    """On a rank: its shards of the result, and the kernel calls that made them."""
    cp = parallel(strategy, pad=case.name.startswith("uneven"))
    with counted_calls() as calls:
        return run_sharded(cp, case, backend=backend), dict(calls)


def run_sharded(cp, case, function=attn.attention, **arguments):
    problem = case.build(DEVICE)
    packing = attn.Packing(seqlens_q=case.lengths_q, device=DEVICE) if case.layout == "packed" else None
    *inputs, dout = (cp.shard(x.detach(), packing, fill=math.nan) for x in (*problem.inputs, problem.dout))
    inputs = [x.requires_grad_() for x in inputs]
    out, lse = function(*inputs, cp=cp, return_lse=True, **problem.arguments, **arguments)
    gradients = torch.autograd.grad(out, [*inputs, *problem.optional.values()], dout)
    return [x.detach().cpu() for x in (out, lse, *gradients)]


@contextlib.contextmanager
def counted_calls():
    calls = collections.Counter()

    def counting(direction, function):
        def run(backend, *arguments):
            calls[backend.name, direction] += 1
            return function(backend, *arguments)

        return mock.patch.object(kernels, direction, run)

    with counting("forward", kernels.forward), counting("backward", kernels.backward):
        yield calls


def label(value):
    return value.name if isinstance(value, Case) else None
