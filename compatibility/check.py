"""Do the guard's rules say what the table measured?"""

from collections.abc import Iterator, Mapping

from attn.doctor.rules import fa4_rules
from compatibility.table import STACKS, Cell, Stack


def disagreements(cells: Mapping[Stack, Cell]) -> Iterator[str]:
    for stack in dict.fromkeys((*STACKS, Stack(*fa4_rules.TESTED.values()))):
        if stack not in cells:
            yield f"{stack}: not measured"
    for stack, cell in cells.items():
        rules = fa4_rules.broken_rules(stack.versions)
        if cell.failed_at and not rules:
            yield f"{stack}: the guard accepts it, and its {cell.failed_at} fails with {cell.error}"
        # A hang shows only when a kernel runs, which the table cannot see.
        if not cell.failed_at and any(rule.shows_on != "gpu" for rule in rules):
            yield f"{stack}: it compiles, and the guard refuses it: {fa4_rules.problem(stack.versions)}"
    for rule in fa4_rules.RULES:
        if not any(rule.applies_to(stack.versions) for stack in cells):
            yield f"no measured stack falls under the rule for {dict(rule.bad)}"
