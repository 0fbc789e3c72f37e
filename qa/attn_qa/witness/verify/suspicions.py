"""Look into an identity that does not seem to hold, by recomputing every row of its sequence and key head."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from ..reading.errors import Unverifiable
from ..reading.problem import Problem
from . import screen
from .blocks import Block, blocks, widest_fast_dtype
from .bound import Expected, norm
from .given import lse_error
from .identities import IDENTITIES, Residuals, applicable, residuals
from .isolation import without_autocast
from .judge import Compute, Judgement, judge
from .report import describe
from .sample import Depth, Sampler
from .scores import LogSum

_STATEMENTS = {
    "values": "Vᵀ dV is not Oᵀ dO",
    "scores": "Qᵀ dQ is not dKᵀ K",
    "shift": "the rows of dK do not sum to zero",
}
_MOST_EXAMINED = 3  # pairs of a call
_MOST_TOLERATED = 2.0  # times the usual residual, however much a series has been cleared of
_OTHER_OUTPUT = "dropout, and an output that forward did not make"


@dataclass
class Experience:
    """What earlier calls like this one have shown, so that the same suspicion is not paid for again."""

    is_whole: bool = True
    makes_its_outputs: bool = False  # The caller does, as one may to pass on a gradient of the LSE.
    tolerated: dict[str, float] = field(default_factory=dict)  # In units of the usual residual.


@dataclass
class Finding:
    applied: list[str]
    lines: list[str] = field(default_factory=list)  # Empty if the identities hold.
    judgement: Judgement = field(default_factory=Judgement)


def check_identities(
    problem: Problem,
    answers: dict[str, Tensor],
    experience: Experience,
    memory: int,
    *,
    follows_forward: bool,
) -> Finding:
    """`follows_forward`: its output is in the very memory that forward gave for these queries."""

    def applied() -> list[str]:
        is_whole = experience.is_whole and (follows_forward or not experience.makes_its_outputs)
        return applicable(problem, answers, is_whole=is_whole)

    if not (names := applied()):
        return Finding([])
    with without_autocast():
        found = residuals(problem, answers, memory)
        for name, pair, residual, usual in _suspects(found, names, experience):
            if name != "scores" and name not in applied():
                continue
            examined = _Pair(problem, answers, pair, memory, follows_forward=follows_forward)
            if (fault := examined.examine(name, residual - usual, experience)) is not None:
                heading = (
                    f"{_STATEMENTS[name]} in sequence {pair[0]}, key head {pair[1]}: "
                    f"the residual is {residual:.3g}, where rounding gives up to {usual:.3g}"
                )
                return Finding(names, [*fault[0], heading], fault[1])
            if name in applied():
                cleared = min(1.25 * residual / max(usual, sys.float_info.min), _MOST_TOLERATED)
                experience.tolerated[name] = max(cleared, experience.tolerated.get(name, 1.0))
    return Finding(applied())


def _suspects(
    found: Residuals, names: list[str], experience: Experience
) -> Iterator[tuple[str, tuple[int, int], float, float]]:
    """The worst pairs under each identity, with their residuals and the usual ones."""
    for name in sorted(names, key=lambda name: name != "scores"):
        norms, usual = (x[IDENTITIES.index(name)] for x in found)
        worst = (norms / usual).nan_to_num(0).flatten().topk(min(_MOST_EXAMINED, norms.numel()))
        for ratio, place in zip(worst.values.tolist(), worst.indices.tolist(), strict=True):
            if ratio > experience.tolerated.get(name, 1.0):
                pair = divmod(place, norms.shape[1])
                yield name, pair, float(norms[pair]), float(usual[pair])


class _Pair:
    def __init__(
        self,
        problem: Problem,
        answers: dict[str, Tensor],
        pair: tuple[int, int],
        memory: int,
        *,
        follows_forward: bool,
    ) -> None:
        self._problem, self._answers, self._pair, self._memory = problem, answers, pair, memory
        self._follows_forward = follows_forward
        self._forward = replace(problem, dout=None, out=None, lse=None, dlse=None)

    def examine(self, name: str, excess: float, experience: Experience) -> tuple[list[str], Judgement] | None:
        """The fault, if there is one. Raises Unverifiable where that cannot be told."""
        problem, needs_output = self._problem, name != "scores"
        has_reference = not (problem.dropout or problem.unread)
        if needs_output and not self._is_whole(Depth.LATER):
            experience.is_whole = False
            return None
        if has_reference and (judgement := self._judge(problem, self._answers, Depth.EVERY_ROW)).is_wrong:
            return describe(judgement), judgement
        if needs_output and not self._is_whole(Depth.EVERY_ROW):
            experience.is_whole = False
            return None
        if not has_reference:
            if excess <= self._bound(name):
                return None
            if needs_output and not self._follows_forward:
                raise Unverifiable(problem.unread or _OTHER_OUTPUT)
            return [], Judgement()
        if not needs_output or not self._has_queries:
            return None
        assert problem.out is not None
        if not (judgement := self._judge(self._forward, {"out": problem.out}, Depth.EVERY_ROW)).is_wrong:
            return None
        if not self._follows_forward:
            experience.makes_its_outputs = True
            return None
        cause = "backward was given a wrong output: forward was wrong, or its output has been changed since"
        return [*describe(judgement), cause], Judgement()

    def _is_whole(self, depth: Depth) -> bool:
        """Whether the LSE is that of these keys alone. Where that cannot be told, it is taken to be."""
        if self._problem.unread or self._problem.lse is None or not self._has_queries:
            return True
        return not self._judge(self._forward, {"lse": self._problem.lse}, depth).is_wrong

    @property
    def _has_queries(self) -> bool:
        return bool(self._problem.queries.lengths[self._pair[0]])

    def _judge(self, problem: Problem, answers: dict[str, Tensor], depth: Depth) -> Judgement:
        return judge(problem, answers, 0, depth, pair=self._pair, memory=self._memory)

    def _bound(self, name: str) -> float:
        """With no exact rows to compare: the rows' own bounds, each weighted as in the identity."""
        problem, squares = self._problem, 0.0
        assert problem.dout is not None
        assert problem.lse is not None
        lse, keep = LogSum(problem.lse), 1 - problem.dropout
        of_forward, of_queries = self._bounds_without_weights() if problem.unread else (None, None)
        if name == "scores":
            compute = of_queries or partial(screen.query_gradients, lse=lse)
            for block, expected in self._all_rows(problem, compute, of_keys=False):
                squares += _summed_squares(block, expected["dq"].bound * norm(block.own_queries().q))
        else:
            for block, expected in self._all_rows(self._forward, of_forward or screen.forward, of_keys=False):
                queries = block.own_queries()
                sizes = norm(block.of_queries("dout", problem.dout, queries))
                sizes = sizes * norm(queries.q) * problem.scale if name == "shift" else sizes
                squares += _summed_squares(block, expected["out"].bound / keep * sizes)
        if problem.unread:  # The keys' side is a sum of the same terms.
            return float(2 * (2 * squares) ** 0.5)
        for block, expected in self._all_rows(problem, partial(screen.key_gradients, lse=lse), of_keys=True):
            keys = block.own_keys()
            bounds = expected["dv"].bound / keep * norm(keys.v) if name == "values" else expected["dk"].bound
            squares += _summed_squares(block, bounds * norm(keys.k) if name == "scores" else bounds)
        return float(2 * squares**0.5)

    def _bounds_without_weights(self) -> tuple[Compute, Compute]:
        """As though each row's whole weight lay on the largest key and value."""
        problem, largest_key, largest_value = self._problem, 0.0, 0.0
        for block, _ in self._all_rows(problem, lambda block: {}, of_keys=True):
            keys = block.own_keys()
            largest_key = max(largest_key, float(norm(keys.k).max()))
            largest_value = max(largest_value, float(norm(keys.v).max()))

        def forward(block: Block) -> dict[str, Expected]:
            assert problem.lse is not None
            lse = block.of_queries("lse", problem.lse, block.own_queries())
            relative = (
                block.precision.roundoff + block.precision.product_error + lse_error(block, lse[..., 0], None)
            )
            return {"out": Expected(lse, relative * largest_value + block.precision.underflow)}

        def query_gradients(block: Block) -> dict[str, Expected]:
            assert problem.dout is not None
            dout = block.of_queries("dout", problem.dout, block.own_queries())
            bound = forward(block)["out"].bound * norm(dout) * largest_key * abs(problem.scale)
            return {
                "dq": Expected(dout, bound + block.precision.underflow * problem.k.shape[1] * largest_key)
            }

        return forward, query_gradients

    def _all_rows(
        self, problem: Problem, compute: Compute, *, of_keys: bool
    ) -> Iterator[tuple[Block, dict[str, Expected]]]:
        sampler = Sampler(problem, 0, Depth.EVERY_ROW, self._pair)
        lengths, heads = (problem.keys.lengths, 1) if of_keys else (problem.queries.lengths, problem.group)
        for batch in sampler.batches(lengths, heads):
            for _, block in blocks(problem, batch, widest_fast_dtype(problem.q), self._memory, careful=False):
                yield block, compute(block)


def _summed_squares(block: Block, bounds: Tensor) -> float:
    return float(bounds.cpu()[block.batch.wanted].square().sum())
