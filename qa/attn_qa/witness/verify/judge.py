"""Compare sampled rows of a kernel's answers with the reference."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..reading.errors import Unverifiable
from ..reading.layout import Layout
from ..reading.problem import INPUTS, Problem
from . import dropout, reference, screen
from .blocks import MEMORY, Block, blocks, screening_dtype
from .bound import Expected, norm
from .isolation import without_autocast
from .lse import lse_of_backward
from .sample import Batch, Depth, Sampler, one_row
from .scores import LogSum

NOT_FINITE = "NaN or infinity in the input"
TOO_LARGE = "gradients too large for their dtype"
_KEY_SIDE = ("dk", "dv")
_MASKED_BY_BIAS = -1e30  # kernels differ on whether a row with such scores sees any key
_ROWS_AT_ONCE = 2**23
_KEPT_OF_A_BLOCK, _ENOUGH_WRONG = 32, 4096

Compute = Callable[[Block], dict[str, Expected]]


class Row(NamedTuple):
    """One wrong row of one answer."""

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


@dataclass
class Judgement:
    rows: list[Row] = field(default_factory=list)  # Some of the wrong ones, the worst first.
    judged: Counter[str] = field(default_factory=Counter)  # How many rows of each answer.
    wrong: Counter[str] = field(default_factory=Counter)
    biased: list[str] = field(default_factory=list)  # Under dropout: heads whose output is wrong on average.
    averaged_heads: int = 0  # Those with rows enough that an output of zeros would be among them.
    # Over each answer's screened rows: the summed squares of their errors, their bounds and their norms.
    squares: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_wrong(self) -> bool:
        return bool(self.rows or self.biased)


def judge(
    problem: Problem,
    answers: dict[str, Tensor],
    seed: int,
    depth: Depth,
    *,
    pair: tuple[int, int] | None = None,
    memory: int = MEMORY,
) -> Judgement:
    """Raises Unverifiable if no row is wrong and some cannot be judged."""
    with without_autocast():
        return _Judge(problem, answers, memory).judge(Sampler(problem, seed, depth, pair))


def judge_finiteness(problem: Problem, answers: dict[str, Tensor], memory: int = MEMORY) -> Judgement:
    with without_autocast():
        return _Judge(problem, answers, memory).judge(None)


class _Judge:
    def __init__(self, problem: Problem, answers: dict[str, Tensor], memory: int) -> None:
        self._problem, self._answers, self._memory = problem, answers, memory
        self._found = Judgement()
        self._unjudged = ""  # why some row was left out

    def judge(self, sampler: Sampler | None) -> Judgement:
        problem, found = self._problem, self._found
        suspects = _not_finite(problem, self._answers, lse_may_be_infinite=not problem.has_no_empty_row)
        inputs = {name: x for name in INPUTS if (x := getattr(problem, name)) is not None}
        if suspects and _not_finite(problem, inputs, lse_may_be_infinite=True):
            raise Unverifiable(NOT_FINITE)
        sinks = self._answers.get("dsinks")
        has_bad_sinks = sampler is None and sinks is not None and not sinks.isfinite().all()
        if sampler is None and not suspects and not has_bad_sinks:
            return found
        lse = None
        if problem.dout is not None:
            lse = lse_of_backward(problem, self._memory)
            self._problem = problem if problem.lse is not None else replace(problem, lse=lse.peak)
        if sampler is not None and not problem.unread:
            self._sample(sampler, lse)
        if has_bad_sinks and lse is not None:
            self._sinks(lse)
        for name, place in suspects.items():
            if not any(row.name == name and math.isinf(row.error) for row in found.rows):
                self._suspect(name, place, lse)
        found.rows.sort(key=lambda row: -row.excess)
        if not found.is_wrong and (self._unjudged or not (found.judged or problem.unread)):
            raise Unverifiable(self._unjudged or "no rows")
        return found

    def _sample(self, sampler: Sampler, lse: LogSum | None) -> None:
        problem = self._problem
        queries = sampler.batches(problem.queries.lengths, problem.group)
        if lse is None:
            self._in_two_steps(queries, screen.forward, reference.forward)
            if problem.appended is not None:
                for batch in sampler.batches(problem.appended.lengths, 1):
                    self._carefully(batch, reference.appended)
            return
        self._in_two_steps(
            queries, partial(screen.query_gradients, lse=lse), partial(reference.query_gradients, lse=lse)
        )
        if problem.dropout:
            return
        self._in_two_steps(
            sampler.batches(problem.keys.lengths, 1),
            partial(screen.key_gradients, lse=lse),
            partial(reference.key_gradients, lse=lse),
        )
        if "dsinks" in self._answers:
            self._sinks(lse)

    def _suspect(self, name: str, place: tuple[int, int, int], lse: LogSum | None) -> None:
        """A row that is not finite is wrong, unless the reference's is not either."""
        problem, (slot, row, head) = self._problem, place
        sequence, position = problem.layout(name, self._answers[name]).find(slot, row)
        batch = one_row(sequence, head if name in _KEY_SIDE else head // problem.group, position, head)
        if lse is None:
            self._carefully(batch, reference.forward, only=name)
        else:
            compute = reference.key_gradients if name in _KEY_SIDE else reference.query_gradients
            self._carefully(batch, partial(compute, lse=lse), only=name)

    def _in_two_steps(self, batches: Iterator[Batch], quickly: Compute, carefully: Compute) -> None:
        found = self._found
        # Nothing is read back until all are under way, so that the GPU does not wait for the host.
        for batch, results in [(batch, self._screen(batch, quickly)) for batch in batches]:
            results = {name: x.cpu() for name, x in results.items()}
            if (tendencies := results.pop("dropout", None)) is not None:
                biased, averaged = dropout.judge_heads(self._problem, batch, tendencies)
                found.biased += biased
                found.averaged_heads += averaged
            doubtful = torch.zeros_like(batch.wanted)
            for errors, bounds, _ in results.values():
                doubtful |= batch.wanted & ~((errors <= bounds) & bounds.isfinite())
            for name, x in results.items():
                found.judged[name] += int((batch.wanted & ~doubtful).sum())
                found.squares[name] = found.squares.get(name, 0) + x[:, batch.wanted].square().sum(1)
            if doubtful.any():
                self._carefully(batch.only(doubtful), carefully)

    def _screen(self, batch: Batch, compute: Compute) -> dict[str, Tensor]:
        """For each answer, the errors, bounds and norms of the batch's rows."""
        problem = self._problem
        results: dict[str, Tensor] = {}
        for place, block in blocks(problem, batch, screening_dtype(problem), self._memory, careful=False):
            for name, expected in compute(block).items():
                if (actual := self._actual(block, name)) is None:
                    continue
                if name == "lse" and problem.has_no_empty_row and problem.q.element_size() <= 4:
                    errors = _distance(actual, expected.exact)
                else:
                    errors, expected = self._errors(name, actual, expected)
                columns = {name: (errors, expected.bound, norm(expected.exact))}
                if problem.dropout and name == "out":
                    columns["dropout"] = dropout.tendencies(problem, actual, expected)
                for key, values in columns.items():
                    if key not in results:
                        results[key] = errors.new_zeros(3, *batch.wanted.shape, dtype=torch.float64)
                    results[key][(slice(None), *place)] = torch.stack(values)
        return results

    def _carefully(self, batch: Batch, compute: Compute, only: str | None = None) -> None:
        for _, block in blocks(self._problem, batch, torch.float64, self._memory, careful=True):
            if only is None and self._found.wrong.total() >= _ENOUGH_WRONG:
                return
            for name, expected in compute(block).items():
                if only in (None, name) and (actual := self._actual(block, name)) is not None:
                    errors, expected = self._errors(name, actual, expected)
                    self._add(name, block.batch, errors, expected, partial(self._places, block, name))

    def _sinks(self, lse: LogSum) -> None:
        expected = reference.sink_gradients(self._problem, lse)
        errors = norm(self._answers["dsinks"].to(expected.exact)[:, None, None] - expected.exact)
        heads = torch.arange(len(errors), device="cpu")[:, None]
        zeros = torch.zeros_like(heads)
        batch = Batch(zeros[:, 0], zeros[:, 0], zeros, heads, zeros == 0)
        self._add("dsinks", batch, errors, expected, lambda: heads[..., None])

    def _where(self, block: Block, name: str) -> tuple[Tensor, Layout, Tensor]:
        """The tensor that holds the block's rows of an answer, its layout, and their positions there."""
        problem, positions = self._problem, block.positions
        if name in ("k", "v"):
            assert problem.appended is not None
            cached = (problem.keys.lengths - problem.appended.lengths)[block.batch.sequences, None]
            return getattr(problem, name), problem.keys, positions + block.upload(cached)
        x = problem.lse if name == "weights" else self._answers[name]
        assert x is not None
        return x, problem.layout("lse" if name == "weights" else name, x), positions

    def _actual(self, block: Block, name: str) -> Tensor | None:
        if name == "weights":  # None of a row's weight may be in excess.
            return torch.zeros_like(block.positions[..., None], dtype=block.dtype)
        if name not in (*self._answers, "k", "v"):
            return None
        x, layout, positions = self._where(block, name)
        return block.take(layout, x, positions, block.heads)

    def _places(self, block: Block, name: str) -> Tensor:
        _, layout, positions = self._where(block, name)
        return torch.stack(torch.broadcast_tensors(*block.locate(layout, positions), block.heads), -1).cpu()

    def _errors(self, name: str, actual: Tensor, expected: Expected) -> tuple[Tensor, Expected]:
        problem = self._problem
        if name != "lse":
            errors = _distance(actual, expected.exact)
            is_unknown = problem.unread or (problem.dropout and name != "weights")
            return errors * 0 if is_unknown else errors, expected  # What is not finite becomes NaN.
        # Libraries mark a row that sees no key with -inf, +inf or 0.
        empty = expected.exact <= _MASKED_BY_BIAS
        marked = actual.isinf() if problem.empty_lse_is_infinite else ~actual.isnan()
        marked |= expected.exact.isfinite() & (actual < _MASKED_BY_BIAS / 2)  # or they add the bias
        errors = norm(torch.where(empty, torch.where(marked, 0.0, math.inf), actual - expected.exact))
        expected = expected._replace(exact=expected.exact.clamp(min=_MASKED_BY_BIAS))
        if self._answers[name].dtype == torch.float32:  # Also for input in float64.
            rounding = torch.finfo(torch.float32).eps * norm(expected.exact) * ~empty[..., 0]
            expected = expected._replace(bound=expected.bound.maximum(rounding))
        return errors, expected

    def _add(
        self, name: str, batch: Batch, errors: Tensor, expected: Expected, find_places: Callable[[], Tensor]
    ) -> None:
        computable = expected.exact.isfinite().all(-1) & expected.bound.isfinite()
        overflows = torch.zeros_like(computable) if expected.overflows is None else expected.overflows
        columns = (errors.nan_to_num(math.inf, math.inf), expected.bound, computable, overflows)
        errors, bounds, computable, overflows = torch.stack([x.double() for x in columns]).cpu()
        incomputable, too_large = computable == 0, (overflows == 1) & errors.isinf()
        if (batch.wanted & (incomputable | too_large)).any():
            self._unjudged = NOT_FINITE if (batch.wanted & incomputable).any() else TOO_LARGE
        judged = batch.wanted & ~incomputable & ~too_large
        wrong = judged & (errors > bounds)
        self._found.judged += Counter({name: int(judged.sum())})
        if not wrong.any():
            return
        self._found.wrong[name] += int(wrong.sum())
        excess = (errors / bounds.clamp(min=sys.float_info.min))[wrong]
        worst = wrong.nonzero()[excess.argsort(descending=True, stable=True)[:_KEPT_OF_A_BLOCK]]
        places, exact = find_places(), expected.exact.cpu()
        for pair, row in worst.tolist():
            self._found.rows.append(
                Row(
                    name=name,
                    sequence=int(batch.sequences[pair]),
                    position=int(batch.positions[pair, row]),
                    head=int(batch.heads[pair, row]),
                    place=tuple(places[pair, row].tolist()),
                    exact=exact[pair, row].clone(),
                    error=float(errors[pair, row]),
                    bound=float(bounds[pair, row]),
                )
            )


def _distance(actual: Tensor, exact: Tensor) -> Tensor:
    """In float32 the square of a tiny gradient's error would vanish."""
    return norm((actual - exact).double())


def _not_finite(
    problem: Problem, tensors: dict[str, Tensor], *, lse_may_be_infinite: bool
) -> dict[str, tuple[int, int, int]]:
    """Of each tensor that has one, the slot, row and head of the first used row that is not finite."""
    tensors = {name: x for name, x in tensors.items() if name != "dsinks" and x.numel()}
    tests = {name: _has_nan if name == "lse" and lse_may_be_infinite else _is_bad for name in tensors}
    # A finite sum has only finite terms, and takes one operator.
    sums = {name: x.sum() for name, x in tensors.items() if x.element_size() > 1}
    places = {
        name: _first_bad_row(problem.layout(name, x), x, tests[name])
        for name, x in tensors.items()
        if not (name in sums and math.isfinite(sums[name])) and tests[name](x)
    }
    return {name: place for name, place in places.items() if place}


def _first_bad_row(layout: Layout, x: Tensor, is_bad: Callable[..., Tensor]) -> tuple[int, int, int] | None:
    used = layout.used(x)
    slots_at_once = max(1, _ROWS_AT_ONCE // (x.shape[1] * x.shape[2]))
    for first in range(0, len(x), slots_at_once):
        slots = slice(first, first + slots_at_once)
        if used[slots].any() and (bad := is_bad(x[slots], -1).cpu() & used[slots, :, None]).any():
            token, head = divmod(int(bad.flatten().byte().argmax()), x.shape[2])
            return first + token // x.shape[1], token % x.shape[1], head
    return None


def _has_nan(x: Tensor, *dim: int) -> Tensor:
    return x.amax(dim).isnan()


def _is_bad(x: Tensor, *dim: int) -> Tensor:
    """It makes no copy of `x`."""
    if x.element_size() == 1:  # FP8 has no reductions. Its NaN and infinity have the highest bits.
        lowest = 0x7C if x.dtype == torch.float8_e5m2 else 0x7F
        return (x.view(torch.int8).amax(dim) >= lowest) | (x.view(torch.uint8).amax(dim) >= 0x80 + lowest)
    return ~torch.stack((x.amin(dim), x.amax(dim))).isfinite().all(0)
