"""Put one call that has returned through the checks that wait for the GPU."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from ..reading.errors import SHORT_OF_MEMORY, Unverifiable, is_out_of_memory
from ..reading.problem import Problem
from .judge import Judgement, judge, judge_finiteness
from .report import describe
from .sample import Depth
from .suspicions import Experience, check_identities

_NO_EVIDENCE = "dropout, with too few rows or answers to judge"


@dataclass
class Findings:
    checks: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    judgement: Judgement = field(default_factory=Judgement)


@dataclass(frozen=True)
class Examination:
    problem: Problem
    seed: int
    depth: Depth | None  # None takes no rows.
    experience: Experience | None  # None takes no identities.
    follows_forward: bool
    memory: int

    def of(self, answers: dict[str, Tensor]) -> Findings:
        """Raises Unverifiable. A job that is short of memory gets smaller blocks, and then no check."""
        for memory in (self.memory, self.memory // 16):
            try:
                return self._within(answers, memory)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        raise Unverifiable(SHORT_OF_MEMORY)

    def _within(self, answers: dict[str, Tensor], memory: int) -> Findings:
        problem = self.problem
        takes_rows = self.depth is not None and not problem.unread
        if self.depth is not None and takes_rows:
            judgement = judge(problem, answers, self.seed, self.depth, memory=memory)
        else:
            judgement = judge_finiteness(problem, answers, memory)
        found = Findings(
            ["finite", *["rows"] * (takes_rows and not problem.dropout)], describe(judgement), judgement
        )
        if found.faults:
            return found
        if problem.dout is not None and self.experience is not None:
            finding = check_identities(
                problem, answers, self.experience, memory, follows_forward=self.follows_forward
            )
            found = Findings(
                found.checks + ["identities"] * bool(finding.applied), finding.lines, finding.judgement
            )
        has_evidence = "identities" in found.checks or judgement.judged["lse"] or judgement.averaged_heads
        if takes_rows and problem.dropout and not has_evidence:
            raise Unverifiable(_NO_EVIDENCE)
        return found
