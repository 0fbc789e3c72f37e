"""Combinations of FlashAttention 4, the CUTLASS DSL and quack that are known not to work.

They are judged from metadata, before any import. compatibility/table.json holds the measurements.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

FA4, DSL, QUACK = STACK = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels")
# The stack that this release of attn is tested with.
TESTED = {FA4: "4.0.0b43", DSL: "4.9.0", QUACK: "0.6.5"}


class Rule(NamedTuple):
    """A stack is bad when it lies in every range of `bad`, and not in every range of `unless`."""

    bad: Mapping[str, str]
    needs: str
    evidence: str
    unless: Mapping[str, str] | None = None
    shows_on: Literal["any machine", "gpu"] = "any machine"

    def applies_to(self, versions: Mapping[str, str | None]) -> bool:
        return _within(versions, self.bad) and not (self.unless and _within(versions, self.unless))

    def describe(self, versions: Mapping[str, str | None]) -> str:
        subject, other = (f"{name} {versions[name]}" for name in self.bad)
        return f"{subject} needs {self.needs}, found {other} ({self.evidence})"


_THR_MMA = "import raises AttributeError: module 'cutlass.cute.core' has no attribute 'ThrMma'"
RULES = (
    Rule(
        {FA4: ">=4.0.0b24", DSL: "<=4.6.0.dev0"},
        needs=f"{DSL}>=4.6.2",
        evidence="on older ones the forward does not compile, and from b31 on import raises ImportError",
        # These three pin that pre-release, and work with it.
        unless={FA4: "<=4.0.0b26", DSL: "==4.6.0.dev0"},
    ),
    Rule(
        {FA4: ">=4.0.0b24", DSL: ">4.6.0.dev0,<4.6.2"},
        needs=f"{DSL}>=4.6.2",
        evidence="where it imports with 4.6.0 or 4.6.1, the backward hangs on SM103: "
        "Dao-AILab/flash-attention#2797",
        shows_on="gpu",
    ),
    Rule(
        # The lower bound spares source builds, which may call themselves 0.0.0.
        {FA4: ">=4.0.0b1,<=4.0.0b15", DSL: ">=4.6.0.dev0"},
        needs=f"{DSL}<4.6",
        evidence=_THR_MMA,
    ),
    Rule(
        {FA4: ">=4.0.0b11,<=4.0.0b25", QUACK: ">=0.6.5"},
        needs=f"{QUACK}<0.6.5",
        evidence="compiling for SM100 raises AttributeError: quack.activation has lost sub_packed_f32x2",
    ),
    Rule(
        {QUACK: ">=0.4.0,<=0.5.0", DSL: ">=4.6.0.dev0"},
        needs=f"{DSL}<4.6",
        evidence=f"{_THR_MMA}; quack 0.6.1 goes with DSL 4.6.0, 0.6.4 with 4.6.2, and 0.6.5 with 4.7 on",
    ),
    Rule(
        {QUACK: ">=0.6.5", DSL: "<4.7"},
        needs=f"{DSL}>=4.7",
        evidence="import raises ImportError: quack uses names that older ones lack",
    ),
)


def broken_rules(versions: Mapping[str, str | None]) -> list[Rule]:
    return [rule for rule in RULES if rule.applies_to(versions)]


def problem(versions: Mapping[str, str | None]) -> str | None:
    """Why these distributions cannot work together. An absent or unreadable version is left to the import."""
    return "; ".join(rule.describe(versions) for rule in broken_rules(versions)) or None


def _within(versions: Mapping[str, str | None], ranges: Mapping[str, str]) -> bool:
    try:
        return all(
            SpecifierSet(allowed).contains(Version(versions.get(name) or ""), prereleases=True)
            for name, allowed in ranges.items()
        )
    except InvalidVersion:
        return False
