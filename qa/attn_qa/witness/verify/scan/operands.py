"""Find the views of a Problem among a call's own tensors, so that a later call need not be read again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...reading.arguments import PLAN

ARGUMENTS, RESULT = range(2)
Path = tuple[Any, ...]
"""The keys that lead to a tensor, from a pair of a call's argument values and its result."""


class Held(NamedTuple):
    """A tensor that the call takes or gives."""

    path: Path
    name: str  # of its argument
    tensor: Tensor


class Holdings:
    def __init__(self, names: Sequence[str], values: Sequence[Any], result: Any, device: Any) -> None:
        named = (_walk((ARGUMENTS, index), names[index], x) for index, x in enumerate(values))
        every = [*_walk((RESULT,), "", result), *(each for found in named for each in found)]
        self.all = [each for each in every if each.tensor.device == device and each.tensor.numel()]
        self._by_memory: dict[int, list[Held]] = {}
        for each in self.all:
            self._by_memory.setdefault(each.tensor.untyped_storage().data_ptr(), []).append(each)

    def of_input(self, view: Tensor, name: str) -> Held | None:
        """Two arguments that are one tensor now may be two in the next call, so the name decides."""
        return next((each for each in self._sharing(view) if each.name == name), None)

    def of_answer(self, view: Tensor, name: str) -> Held | None:
        returned = (each for each in self._sharing(view) if each.path[0] == RESULT)
        found = next((each for each in returned if each.tensor.data_ptr() == view.data_ptr()), None)
        return found or self.of_input(view, name)

    def of_lengths(self, view: Tensor, side: str) -> Held | None:
        """`side` is q or k, in which the name of such an argument ends."""

        def fitness(each: Held) -> tuple[bool, bool]:
            name = str(each.path[-1]) if each.name == PLAN else each.name
            return each.tensor.data_ptr() == view.data_ptr(), name.endswith(side)

        return max(self._sharing(view), key=fitness, default=None)

    def _sharing(self, view: Tensor) -> list[Held]:
        return self._by_memory.get(view.untyped_storage().data_ptr(), [])


def _walk(path: Path, name: str, x: Any) -> Iterator[Held]:
    if isinstance(x, Tensor):
        yield Held(path, name, x)
    elif isinstance(x, (tuple, list, dict)):
        for key, item in x.items() if isinstance(x, dict) else enumerate(x):
            yield from _walk((*path, key), name, item)
