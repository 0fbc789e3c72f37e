"""Floors add up over a suite's runs, so running its tests once more could make up for deleted ones."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from attn_qa.gate.losses import runs_of, setting_changes, within
from attn_qa.matrix import Matrix, Step, Suite
from attn_qa.model import passing
from attn_qa.model.result import Result
from attn_qa.model.suite import FLOORS

_Runs = dict[tuple[str, int], Step]  # By environment and step.


def losses(base: Matrix, head: Matrix, results: Mapping[str, Sequence[Sequence[Result]]]) -> Iterator[str]:
    """`results` has, for each suite that ran, the shards of each of its architectures and variants."""
    for name in base.suites.keys() & head.suites.keys():
        old, new = base.suites[name], head.suites[name]
        before, after = _runs(base, old), _runs(head, new)
        kept, growth = _kept(before, after), _growth(before, after)
        needed = {
            floor: math.ceil(getattr(old, floor) * growth) for floor in FLOORS if getattr(old, floor) > 1
        }
        short = {floor: number for floor, number in needed.items() if getattr(new, floor) < number}
        if results.get(name) and kept != after and _growth(before, kept) <= 1:
            for shards in results[name]:
                for why in passing.floors(base, old, [_only(kept, result) for result in shards]):
                    yield f"{name}: its new runs hide a loss; in those that it had, {why}"
        elif growth > 1 and short:
            floors = " and ".join(f"{floor} to {number}" for floor, number in short.items())
            yield f"{name}: its tests now run more often, which could hide deleted ones; raise {floors}"


def _runs(matrix: Matrix, suite: Suite) -> _Runs:
    return {
        (environment, number): step
        for environment in suite.environment
        for number, step in enumerate(runs_of(matrix, suite, environment), 1)
    }


def _parts(step: Step) -> list[Step]:
    return [step.model_copy(update={"tests": (test,)}) for test in step.tests or ()] or [step]


def _overlap(part: Step, run: Step) -> bool:
    if part.command and part.command == run.command:
        return True
    return any(
        within(test, (other,)) or within(other, (test,))
        for test in part.tests or ()
        for other in run.tests or ()
    )


def _times(part: Step, runs: _Runs) -> int:
    """The most runs that one of the part's tests can be in. Those that divide it among them count once."""
    pieces = [piece for run in runs.values() for piece in _parts(run) if _overlap(part, piece)]
    return max((sum(_covers(run, piece) for run in runs.values()) for piece in pieces), default=0)


def _covers(run: Step, part: Step) -> bool:
    if not part.tests:
        return run.command == part.command
    named = (*(run.tests or ()), *run.args, *(run.command or ()))
    return all(within(test, tuple(filter(None, named))) for test in part.tests)


def _growth(before: _Runs, after: _Runs) -> Fraction:
    parts = (part for step in before.values() for part in _parts(step))
    return max(Fraction(_times(part, after), _times(part, before)) for part in parts)


def _kept(before: _Runs, after: _Runs) -> _Runs:
    """The runs that take over from the base's."""
    taken: set[tuple[tuple[str, int], object]] = set()
    for (environment, _), step in before.items():
        for part in _parts(step):
            changes = {
                key: len(list(setting_changes(part, run, environment)))
                for key, run in after.items()
                if key[0] == environment and _covers(run, part) and (key, part.tests) not in taken
            }
            if changes:
                taken.add((min(changes, key=changes.__getitem__), part.tests))
    return {key: after[key] for key, _ in taken}


def _only(kept: _Runs, result: Result) -> Result:
    runs = tuple(run for run in result.runs or () if (run.environment, run.step) in kept)
    return result.model_copy(
        update={
            "runs": runs,
            "counts": result.counts.model_copy(update={"passed": sum(run.passed for run in runs)}),
            "calling": sum((Counter(run.calling) for run in runs), Counter()),
        }
    )
