"""Turn a recording from `attn-qa run --record` into weighted trials. Its format: docs/guides/compare.md."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from attn.bench.records import Sample, Trial
from attn.bench.shapes import Shape
from attn.files import BadFile
from attn.selection import rankings

SAMPLE_SIZE = 24
_MOST_SEQUENCES = 2**24  # of all distinct calls: a few bytes may stand for any number of them
_OVERHEAD = {"cuda": 6e9, "cpu": 6e5}  # the operations that fit in the time that it takes to make any call
_SIZES = ("name", "batch", "length", "keys", "packed", "key_lengths", "window", "ahead")
_AS_RECORDED = ("dtype", "heads", "kv_heads", "dim", "value_dim", "page_size")
_OPTIONS = ("softcap", "dropout", "deterministic", "alibi", "sinks")


class _Call(pydantic.BaseModel, extra="allow"):
    """The fields that `Shape` has under the same name are left for it to check."""

    device: Literal["cuda", "cpu"]
    layout: Literal["dense", "packed", "cache"]
    batch: PositiveInt
    queries: list[NonNegativeInt] = Field(min_length=1, fail_fast=True)
    keys: list[NonNegativeInt] = Field(min_length=1, fail_fast=True)
    cache_length: NonNegativeInt = 0
    left: NonNegativeInt | None = None
    right: NonNegativeInt | None = None
    top_left: bool = False
    chunk: NonNegativeInt = 0
    bias: str | None = None
    forward: NonNegativeInt
    backward: NonNegativeInt = 0


class _Recording(pydantic.BaseModel):
    version: Literal[1]
    left_out: dict[str, NonNegativeInt] = Field(default={})
    calls: list[_Call] = Field(fail_fast=True)


class _Item(NamedTuple):
    work: float  # of one call
    calls: int
    shape: Shape
    training: bool


def trials(path: Path, device: str, size: int) -> tuple[list[Trial], Sample]:
    """At most `size` trials. Each stands for a run of calls of one kind and of similar work."""
    recording = rankings.read(path, _Recording)
    if sum(call.batch for call in recording.calls) > _MOST_SEQUENCES:
        raise BadFile(
            f"{path}: its calls hold over {_MOST_SEQUENCES:,} sequences, the most that attn replays"
        )
    left_out, counts = Counter(recording.left_out), Counter[tuple[Shape, bool]]()
    elsewhere = all(call.device != device for call in recording.calls)
    for call in recording.calls:
        shape = _shape(call) if elsewhere or call.device == device else "made on another device"
        if isinstance(shape, str):
            left_out[shape] += max(call.forward, call.backward)
        else:
            counts[shape, True] += call.backward
            counts[shape, False] += max(0, call.forward - call.backward)
    kinds = defaultdict(list)
    for (shape, training), calls in (+counts).items():
        kind = [value for name, value in vars(shape).items() if name not in _SIZES]
        kind += [training, bool(shape.packed), shape.is_cache, shape.longest == 1, not shape.window]
        work = shape.flops(training, tile=64) + _OVERHEAD[device] * (3.5 if training else 1)
        kinds[*kind, not shape.ahead].append(_Item(work, calls, shape, training))
    runs = sorted((sorted(kind, key=lambda item: item.work) for kind in kinds.values()), key=_work)[::-1]
    left_out["of kinds that the sample has no room for"] = sum(x.calls for run in runs[size:] for x in run)
    runs = _divided(runs[:size], size)
    if not runs:
        reasons = "".join(f"; {count} calls: {reason}" for reason, count in (+left_out).items())
        raise BadFile(f"{path}: it holds no call that attn can replay{reasons}")
    calls = sum(item.calls for run in runs for item in run)
    sample = Sample(str(path), calls, sum(map(len, runs)), len(runs), {**+left_out})
    return [_trial(number, run) for number, run in enumerate(runs, 1)], sample


def _shape(call: _Call) -> Shape | str:
    """Or why attn has none for it."""
    if call.top_left or call.chunk:
        return "attn has no mask that is in chunks, or aligned with the first key"
    if call.left is not None and call.right is None:
        return "a window with no end on the right is no shape of the benchmark"
    given = call.model_extra or {}
    fields: dict[str, Any] = {name: given[name] for name in (*_AS_RECORDED, *_OPTIONS) if name in given}
    queries, keys = (tuple(x * (call.batch // len(x))) for x in (call.queries, call.keys))
    if call.layout == "dense":
        fields |= {"batch": call.batch, "length": queries[0], "keys": keys[0]}
    elif call.layout == "cache" and len(set(queries)) == 1 and not call.backward:
        fields |= {"batch": call.batch, "length": queries[0], "keys": call.cache_length, "key_lengths": keys}
    else:
        fields |= {"packed": queries, "key_lengths": () if keys == queries else keys}
    window = None if call.left is None else call.left + 1
    try:
        return Shape(
            name="", causal=call.right == 0, window=window, ahead=call.right or None, mask=call.bias, **fields
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        return ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])


def _divided(runs: list[list[_Item]], size: int) -> list[list[_Item]]:
    """Halve the run that one call stands for least well, until there are `size`."""
    scored = [(_doubt(run), run) for run in runs]
    while len(scored) < size and any(doubt for doubt, _ in scored):
        scored.sort(key=lambda pair: pair[0])
        _, run = scored.pop()
        half = _median_place(run) or 1
        scored += [(_doubt(part), part) for part in (run[:half], run[half:])]
    return sorted((run for _, run in scored), key=_work, reverse=True)


def _doubt(run: list[_Item]) -> float:
    """Calls of equal work still differ in shape."""
    return (len(run) > 1) * (1.1 - run[0].work / run[-1].work) * _work(run)


def _work(run: list[_Item]) -> float:
    return sum(item.calls * item.work for item in run)


def _median_place(run: list[_Item]) -> int:
    return bisect_left([*itertools.accumulate(item.calls * item.work for item in run)], _work(run) / 2)


def _trial(number: int, run: list[_Item]) -> Trial:
    work, _, shape, training = run[_median_place(run)]
    named = shape.model_copy(update={"name": f"{number}: {shape.summary}"})
    return Trial(named, training, small=True, weight=_work(run) / work, calls=sum(x.calls for x in run))
