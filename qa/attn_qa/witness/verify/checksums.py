"""Notice a kernel that writes into its inputs. Its answer would otherwise be judged by what it left there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..reading.problem import INPUTS, Problem

_ELEMENTS_AT_ONCE = 2**23
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Checksums:
    """A sum of each used token's bits, weighted by their place in it and taken before the call."""

    def __init__(self, problem: Problem) -> None:
        self._inputs = _inputs(problem)
        self._before = {name: _sums(*each) for name, each in self._inputs.items()}

    def changed(self) -> list[str]:
        return [name for name, each in self._inputs.items() if not _sums(*each).equal(self._before[name])]


class ArgumentSums:
    """Of every tensor among a call's arguments, where it is not yet known which are its inputs."""

    def __init__(self, values: Iterable[Any]) -> None:
        tensors = [x for x in values if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
        self._before = [(x, _row_sums(x)) for x in tensors]

    def changed(self) -> list[Tensor]:
        return [x for x, sums in self._before if not _row_sums(x).equal(sums)]


def _row_sums(x: Tensor) -> Tensor:
    """They wrap around, so that no wider copy is made."""
    bits = x.detach().view(_SAME_WIDTH[x.element_size()])
    return bits.sum(-1, dtype=bits.dtype)


def _inputs(problem: Problem) -> dict[str, tuple[Tensor, Tensor]]:
    """Each as (slots, rows, heads, dim), with the slot and row of every token that must stay as it is."""
    if problem.appended is not None:  # The new tokens' places are the kernel's to write.
        lengths = problem.keys.lengths - problem.appended.lengths
        problem = replace(problem, keys=replace(problem.keys, lengths=lengths))
    found = {}
    for name in INPUTS:
        if (x := getattr(problem, name)) is not None:
            used = problem.layout(name, x).used(x)
            found[name] = x, (used if x.stride(0) else used.any(0, keepdim=True)).nonzero()
    for name in ("bias", "alibi_slopes", "sinks", "k_new", "v_new"):
        if (x := getattr(problem, name)) is not None:
            x = without_repeats(x)[(None,) * (4 - x.dim())]
            x = x.transpose(1, 2) if name == "bias" else x
            found[name] = x, torch.ones(x.shape[:2], device="cpu").nonzero()
    return found


def without_repeats(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _sums(x: Tensor, tokens: Tensor) -> Tensor:
    steps = (x.shape[3], x.storage_offset(), *x.stride()[:3])
    has_whole_words = x.stride(3) == 1 and not any(each * x.element_size() % 8 for each in steps)
    bits = x.view(torch.int64 if has_whole_words else _SAME_WIDTH[x.element_size()])
    weights = torch.arange(1, 2 * bits.shape[2] * bits.shape[3] + 1, 2, device=x.device)
    at_once = max(1, _ELEMENTS_AT_ONCE // max(1, len(weights)))
    parts = tokens.to(x.device).split(at_once)
    return torch.cat([bits[part[:, 0], part[:, 1]].flatten(1).long().mul_(weights).sum(1) for part in parts])
