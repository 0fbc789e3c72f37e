"""Fill FA4's disk cache from several processes. Ranks would all compile the same kernels, one at a time."""

import collections
import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from attention.parallel.trials import WORLDS, common_cases
from attn.backends import BACKENDS
from attn.parallel.all_gather import AllGather
from attn.parallel.balancer import balance
from attn.parallel.documents import DocumentMask
from attn.parallel.masks import ZigzagMask
from attn.parallel.ring import Ring
from attn.parallel.zigzag import Zigzag
from support.target import DEVICE

_TILE = 128  # backward has kernels of its own for lengths that fit one tile


def compile_common_cases(worlds):
    """One process for each forward kernel. Its other backward kernels go to whichever is done first."""
    groups = block_cases()
    cases = [group[0] for group in groups] + [case for group in groups for case in group[1:]]
    with ProcessPoolExecutor(len(groups), multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_run, cases)
        for ranks in worlds.values():  # They would else be idle, and then each world would wait for this.
            ranks.run(import_fa4)
        list(results)


def import_fa4():
    return BACKENDS["fa4"].status.usable


def block_cases():
    """A call in one process for each kind of block that the common cases lead to, by its forward kernel."""
    kinds = collections.defaultdict(dict)
    for size in WORLDS:
        for case in common_cases(size):
            call = case.call("cpu", None)
            lengths = case.lengths_q if call.extent.packed else case.lengths_q[:1]
            layout = Zigzag(tuple(length + -length % (2 * size) for length in lengths), lengths)
            mask = ZigzagMask(layout, (call.left, call.right), call.extent.packed, size)
            calls = [*Ring.all_rectangles(mask), *AllGather.all_rectangles(mask)]
            if call.extent.packed:
                documents = DocumentMask(lengths, balance(lengths, size), mask.window)
                for rank, fetches in enumerate(documents.fetches()):
                    calls += [documents.local(rank), *documents.remote(fetches)]
            for rectangles in calls:
                rows, keys = (tuple(len(rectangle[side]) for rectangle in rectangles) for side in (0, 1))
                block = dataclasses.replace(
                    case,
                    lengths_q=rows,
                    lengths_kv=keys,
                    causal=False,
                    window_size=rectangles[0].window,
                    sinks=False,
                )
                fitted = block.call("cpu", None)
                forward = case.layout, case.dims, case.softcap, fitted.left is None, fitted.right is None
                kinds[forward].setdefault((max(rows) > _TILE, max(keys) > _TILE), block)
    return [list(group.values()) for group in kinds.values()]


def _run(case):
    case.build(DEVICE).run(backend="fa4").dq.cpu()
