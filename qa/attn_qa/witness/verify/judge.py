"""Compare a kernel's answers with the reference."""

from __future__ import annotations

import math
import random
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reading.errors import Unverifiable
from ..reading.problem import INPUTS, Problem
from . import sample
from .bound import Expected, norm
from .reference import Reference, sink_gradient

_KEY_SIDE = ("dk", "dv")
_SMALL = 2**21  # elements: one copy of such a tensor costs less than many reads of its rows
_MASKED_BY_BIAS = -1e30  # kernels differ on whether a row with such scores sees any key
_NOT_FINITE = "NaN or infinity in the input"


class Row(NamedTuple):
    """One row of one answer, judged."""

    name: str
    sequence: int
    position: int
    head: int
    place: tuple[int, ...]  # its index in the answer's view
    exact: Tensor
    error: float  # infinite if the kernel's row is not finite
    bound: float

    @property
    def sees_no_key(self) -> bool:
        return self.name == "lse" and float(self.exact) <= _MASKED_BY_BIAS

    @property
    def excess(self) -> float:
        return self.error / max(self.bound, sys.float_info.min)


def judge(problem: Problem, answers: dict[str, Tensor], seed: int, depth: sample.Depth) -> list[Row]:
    """The sampled rows, the worst first. Raises Unverifiable if none is wrong and some cannot be judged."""
    inputs = {name: x for name in INPUTS if (x := getattr(problem, name)) is not None}
    copies: dict[str, Any] = _on_host(inputs)
    problem, answers = replace(problem, **copies), _on_host(answers)
    suspects = {name: place for name, x in answers.items() if (place := _not_finite(problem, name, x))}
    if suspects and any(_not_finite(problem, name, x) for name, x in copies.items()):
        raise Unverifiable(_NOT_FINITE)
    comparison = _Comparison(problem, answers)
    lot = random.Random(seed)
    for sequence, key_head in sample.pairs(problem, lot, depth):
        comparison.sampled(sequence, key_head, lot)
    for name, (slot, row, head) in suspects.items():
        sequence, position = problem.layout(name, answers[name]).find(slot, row)
        if name in _KEY_SIDE:
            comparison.keys(sequence, head, [position])
        else:
            comparison.queries(sequence, head // problem.group, [(position, head)])
    if "dsinks" in answers:
        comparison.sinks()
    rows = sorted(comparison.rows, key=lambda row: -row.excess)
    if not rows or (comparison.unjudged and rows[0].excess <= 1):
        raise Unverifiable(comparison.unjudged or "no rows")
    return rows


class _Comparison:
    def __init__(self, problem: Problem, answers: dict[str, Tensor]) -> None:
        self._problem, self._answers = problem, answers
        self._seen: dict[tuple[str, tuple[int, ...]], Row] = {}
        self.unjudged = ""  # why some row was left out

    @property
    def rows(self) -> list[Row]:
        return list(self._seen.values())

    def sampled(self, sequence: int, key_head: int, lot: random.Random) -> None:
        problem = self._problem

        def positions(length: Tensor) -> list[int]:
            return sorted(position for position, _ in sample.rows(int(length), 1, lot))

        if rows := sample.rows(int(problem.queries.lengths[sequence]), problem.group, lot):
            self.queries(sequence, key_head, [(row, key_head * problem.group + head) for row, head in rows])
        if problem.dout is not None and (keys := positions(problem.keys.lengths[sequence])):
            self.keys(sequence, key_head, keys)
        if problem.appended is not None and (new := positions(problem.appended.lengths[sequence])):
            cached = problem.keys.lengths[sequence] - problem.appended.lengths[sequence]
            for name, expected in Reference(problem, sequence, key_head).appended(_tensor(new)).items():
                heads = _tensor([key_head] * len(new))
                self._compare(name, getattr(problem, name), sequence, cached + _tensor(new), heads, expected)

    def queries(self, sequence: int, key_head: int, rows: list[tuple[int, int]]) -> None:
        reference = Reference(self._problem, sequence, key_head)
        positions, heads = _tensor(sorted(rows)).unbind(1)
        compute = reference.forward if self._problem.dout is None else reference.query_gradients
        self._compare_all(sequence, positions, heads, compute(positions, heads))

    def keys(self, sequence: int, key_head: int, rows: list[int]) -> None:
        positions, heads = _tensor(rows), _tensor([key_head] * len(rows))
        expected = Reference(self._problem, sequence, key_head).key_gradients(positions)
        self._compare_all(sequence, positions, heads, expected)

    def sinks(self) -> None:
        dsinks = self._answers["dsinks"].cpu().double()
        for head in {0, len(dsinks) - 1}:
            expected = sink_gradient(self._problem, head)
            self._add("dsinks", [(0, 0, head, (head,))], norm(dsinks[head] - expected.exact), expected)

    def _compare_all(
        self, sequence: int, positions: Tensor, heads: Tensor, all_: dict[str, Expected]
    ) -> None:
        for name, expected in all_.items():
            if name in self._answers:
                self._compare(name, self._answers[name], sequence, positions, heads, expected)

    def _compare(
        self, name: str, x: Tensor, sequence: int, positions: Tensor, heads: Tensor, expected: Expected
    ) -> None:
        layout = self._problem.layout(name, x)
        actual = layout.take(x, sequence, positions, heads)
        if name == "lse":
            # Libraries mark a row that sees no key with -inf, +inf or 0.
            empty = expected.exact <= _MASKED_BY_BIAS
            marked = actual.isinf() if self._problem.empty_lse_is_infinite else ~actual.isnan()
            marked |= expected.exact.isfinite() & (actual < _MASKED_BY_BIAS / 2)  # or they add the bias
            errors = torch.where(empty, torch.where(marked, 0.0, math.inf), actual - expected.exact)
            expected = expected._replace(exact=expected.exact.clamp(min=_MASKED_BY_BIAS))
            if x.dtype == torch.float32:  # Also for input in float64.
                rounding = torch.finfo(x.dtype).eps * norm(expected.exact) * ~empty[:, 0]
                expected = expected._replace(bound=expected.bound.maximum(rounding))
        else:
            errors = actual - expected.exact
        places = torch.stack((positions, heads, *layout.locate(sequence, positions)), 1).tolist()
        labels = [(sequence, position, head, (slot, row, head)) for position, head, slot, row in places]
        self._add(name, labels, norm(errors), expected)

    def _add(self, name: str, labels: list[Any], errors: Tensor, expected: Expected) -> None:
        computable = expected.exact.isfinite().all(1) & expected.bound.isfinite()
        columns = (x.tolist() for x in (errors, expected.bound, computable, expected.overflows))
        for label, exact, error, bound, finite, overflows in zip(
            labels, expected.exact, *columns, strict=True
        ):
            if not finite:
                self.unjudged = _NOT_FINITE
            elif overflows and not math.isfinite(error):
                self.unjudged = "gradients too large for their dtype"
            else:
                sequence, position, head, index = label
                error = math.inf if math.isnan(error) else error
                self._seen[name, index] = Row(name, sequence, position, head, index, exact, error, bound)


def _tensor(values: list[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.cpu() if x.numel() <= _SMALL else x for name, x in tensors.items()}


def _not_finite(problem: Problem, name: str, x: Tensor) -> tuple[int, int, int] | None:
    """The slot, row and head of the first used row that is not finite. It makes no copy of `x`."""
    if name == "dsinks" or not x.numel():
        return None

    if x.element_size() == 1:  # FP8 has no reductions.
        x = x.bfloat16()

    def is_bad(*dim: int) -> Tensor:
        low, high = x.amin(dim).cpu(), x.amax(dim).cpu()
        return high.isnan() if name == "lse" else ~(low.isfinite() & high.isfinite())

    if not is_bad() or not (bad := is_bad(-1) & problem.layout(name, x).used(x)[..., None]).any():
        return None
    token, head = divmod(int(bad.flatten().byte().argmax()), x.shape[2])
    return (*divmod(token, x.shape[1]), head)
