"""Put one call that has returned through the checks that wait for the GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from ..reading.errors import SHORT_OF_MEMORY, TooLargeAPart, Unverifiable, WrongForm, is_out_of_memory
from ..reading.problem import Part, Problem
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
    first_sequence: int = 0  # of the whole call, if this is a part of one

    def of(self, answers: dict[str, Tensor]) -> Findings:
        """Raises Unverifiable. A job that is short of memory gets smaller blocks, and then no check."""
        for memory in (self.memory, self.memory // 16):
            try:
                return (
                    self._in_parts(answers, memory) if self.problem.parts else self._within(answers, memory)
                )
            except TooLargeAPart:
                if memory == self.memory:
                    raise
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        raise Unverifiable(SHORT_OF_MEMORY)

    def _in_parts(self, answers: dict[str, Tensor], memory: int) -> Findings:
        """No rows are given of a fault, since they are not those of the call's own answers."""
        assert self.problem.parts is not None
        found, unjudged = Findings(), None
        try:
            for part in self.problem.parts(answers, memory):
                try:
                    found = self._of_a_part(part, memory // 2)
                except Unverifiable as reason:  # A later part may still be wrong.
                    unjudged = str(reason)
                if found.faults:
                    return Findings(found.checks, found.faults)
                del part
        except WrongForm as fault:
            return Findings(["finite"], [str(fault)])
        if unjudged:
            raise Unverifiable(unjudged)
        return found

    def _of_a_part(self, part: Part, memory: int) -> Findings:
        seed = (self.seed + part.first_sequence * 7919) % 2**63  # Each part takes other rows.
        examination = replace(self, problem=part.problem, seed=seed, first_sequence=part.first_sequence)
        return examination._within(part.answers, memory)

    def _within(self, answers: dict[str, Tensor], memory: int) -> Findings:
        problem = self.problem
        takes_rows = self.depth is not None and not problem.unread
        if self.depth is not None and takes_rows:
            judgement = judge(problem, answers, self.seed, self.depth, memory=memory)
        else:
            judgement = judge_finiteness(problem, answers, memory)
        judgement.rows = [row._replace(sequence=self.first_sequence + row.sequence) for row in judgement.rows]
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
