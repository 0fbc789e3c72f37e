"""Fill FA4's disk cache from several processes. Ranks would all compile the same kernels, one at a time."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from attention.parallel.trials import WORLDS, common_cases
from attn.parallel.all_gather import AllGather
from attn.parallel.balancer import balance
from attn.parallel.documents import DocumentMask
from attn.parallel.masks import ZigzagMask
from attn.parallel.ring import Ring
from attn.parallel.zigzag import Zigzag
from support.target import DEVICE

_TILE = 128  # backward has kernels of its own for lengths that fit one tile


def compile_common_cases():
    cases = block_cases()
    with ProcessPoolExecutor(min(len(cases), 10), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_run, cases))


def block_cases():
    """A call in one process for each kind of block that the common cases lead to."""
    kinds = {}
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
                sides = (fitted.left is None, fitted.right is None, max(rows) > _TILE, max(keys) > _TILE)
                kinds.setdefault((case.layout, case.dims, case.softcap, sides), block)
    return list(kinds.values())


def _run(case):
    case.build(DEVICE).run(backend="fa4").dq.cpu()
