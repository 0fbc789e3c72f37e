"""Count each distinct call by its shapes, lengths and options, for `attn-qa run --record`.

The fields are those of model/recording.py. Of the tensors' values only the lengths are read.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from . import events, interruptions
from .families.family import Family
from .reading.arguments import Arguments, identity
from .reading.errors import Misuse, Unverifiable
from .reading.problem import Problem
from .reading.reader import Reader
from .verify.isolation import is_capturing, isolated

_MOST_REMEMBERED = 1024
_LENGTHS = (torch.int32, torch.int64)


class Recorder:
    """Of one entry point."""

    def __init__(self, kernel: str, direction: str, family: Family | None, entry: str, function: Any) -> None:
        self._kernel, self._direction = kernel, direction
        self._reader = Reader(family, entry, function) if family else None
        self._remembered: dict[object, tuple[bytes, dict[str, Any]]] = {}

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            key, fields = self._look_up(args, kwargs)
        except (Unverifiable, Misuse) as reason:
            fields = {"left_out": reason.heading if isinstance(reason, Misuse) else str(reason)}
            key = _digest(fields)
        except Exception as error:
            interruptions.pass_on(error)
            fields = {"left_out": f"the recorder failed: {type(error).__name__}: {str(error)[:120]}"}
            key = _digest(fields)
        page, place = events.counters.get((self, key)) or events.add_counter(
            (self, key), "recorded", kernel=self._kernel, direction=self._direction, **fields
        )
        page[place] += 1

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
        if self._reader is None:
            raise Unverifiable("a kernel with unknown arguments")
        args, kwargs = self._reader.gather(args, kwargs)
        values = (*args, *kwargs.values())
        tensors = [x for x in values if isinstance(x, Tensor)]
        if any(x.is_nested for x in tensors):
            raise Unverifiable("nested tensors")
        facts = self._reader.family.recorded_with(self._reader.name, values)
        trains, deterministic = facts.get("with_backward", False), facts.get("deterministic", False)
        with isolated():
            if any(map(_is_wrapped, tensors)):
                args, kwargs = tuple(map(_unwrapped, args)), {key: _unwrapped(x) for key, x in kwargs.items()}
                values = (*args, *kwargs.values())
            seen = (trains, deterministic, *kwargs, *map(_identity, values))
            if (found := self._remembered.get(seen)) is None:
                call = self._reader.bind(args, kwargs)
                described = _describe(self._reader.read(call), call)
                if (trains or self._direction == "backward") and (deterministic or call["deterministic"]):
                    described["deterministic"] = True
                fields = {"call": described, "with_backward": trains}
                if len(self._remembered) >= _MOST_REMEMBERED:
                    self._remembered.clear()
                found = self._remembered[seen] = _digest(fields), fields
        return found


def _is_wrapped(x: Any) -> bool:
    return isinstance(x, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x)


def _unwrapped(x: Any) -> Any:
    """A tensor of the same shape, from under torch.func's transforms. Of a batch it is the first."""
    if not _is_wrapped(x):
        return x
    inner, axis = _unwrapped(torch._C._functorch.get_unwrapped(x)), torch._C._functorch.maybe_get_bdim(x)
    return inner if axis < 0 else inner.select(axis, 0)


def _digest(fields: dict[str, Any]) -> bytes:
    """A job may have millions of distinct calls, and each has a counter for as long as it runs."""
    return hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()


def _identity(x: Any) -> object:
    """All of an argument that its description can depend on."""
    if not isinstance(x, Tensor) or x.dtype not in _LENGTHS or not x.dim() or x.numel() != len(x):
        return identity(x)
    if is_capturing():
        raise Unverifiable("lengths under graph capture")
    return tuple(x.flatten().tolist())


def _describe(problem: Problem, call: Arguments) -> dict[str, Any]:
    if problem.mask_mod or problem.score_mod:
        raise Unverifiable("a mask or score function")
    q, k, v = problem.q, problem.k, problem.v
    if v.element_size() == 1:
        raise Unverifiable("FP8")
    queries, keys = problem.queries.lengths.tolist(), problem.keys.lengths.tolist()
    if not (any(queries) and any(keys)):
        raise Unverifiable("no queries or no keys")
    masked = problem.left is not None or problem.right is not None
    layout, pages = _layout(problem), problem.keys.pages
    options = {
        "cache_length": layout == "cache" and k.shape[1] * (1 if pages is None else pages.shape[1]),
        "page_size": problem.keys.page_size,
        "top_left": masked and not problem.bottom_right and queries != keys,
        "chunk": problem.chunk,
        "softcap": problem.softcap,
        "dropout": problem.dropout,
        "alibi": problem.alibi_slopes is not None,
        "sinks": problem.sinks is not None,
        "bias": problem.bias is not None and _axes(problem.bias),
    }
    return {
        "device": "cuda" if q.is_cuda else "cpu",
        "dtype": str(q.dtype).removeprefix("torch."),
        "layout": layout,
        "heads": q.shape[2],
        "kv_heads": k.shape[2],
        "dim": q.shape[3],
        "value_dim": v.shape[3],
        "batch": len(queries),
        "queries": queries[:1] if len(set(queries)) == 1 else queries,
        "keys": keys[:1] if len(set(keys)) == 1 else keys,
        "left": problem.left,
        "right": problem.right,
        "scale": None if math.isclose(problem.scale, q.shape[3] ** -0.5, rel_tol=1e-6) else problem.scale,
        **{name: value for name, value in options.items() if value},
    }


def _layout(problem: Problem) -> str:
    sides = problem.queries, problem.keys
    if problem.keys.pages is not None:
        return "cache"
    if problem.keys.is_cut and not problem.keys.is_packed and not problem.queries.is_cut:
        return "cache"
    is_ragged = any(side.is_packed for side in sides) or problem.queries.is_cut or problem.keys.starts.any()
    return "packed" if is_ragged else "dense"


def _axes(bias: Tensor) -> str:
    """Those of batch, heads and queries along which it is not broadcast, and the keys."""
    sizes = zip("bhq", bias.shape, bias.stride(), strict=False)
    return "".join(axis for axis, size, stride in sizes if size > 1 and stride) + "k"
