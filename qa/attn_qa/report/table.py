"""The suite ownership table."""

from collections.abc import Mapping

from attn_qa.matrix import Matrix, Suite
from attn_qa.report import phrases
from attn_qa.report.page import Cell, Code, Line, Table

_COLUMNS = ("Suite", "Level", "Architectures", "Generation", "Pinned versions", "CP", "Tests owned", "Runs")

Pins = Mapping[str, Mapping[str, str] | None]  # By environment's label; None until it is locked.


def ownership_table(matrix: Matrix, pins: Pins) -> Table:
    return Table(_COLUMNS, [_row(matrix, suite, pins) for suite in matrix.suites.values()])


def _row(matrix: Matrix, suite: Suite, pins: Pins) -> list[Cell]:
    architectures: list[Line] = []
    for name in suite.architectures:
        architectures.append(phrases.architecture(matrix.architectures[name]))
        if not matrix.architectures[name].has_runner:
            architectures.append(f"(no runner: {name} is not covered)")
    generation = matrix.generation(suite)
    return [
        Code(suite.name),
        suite.level,
        architectures,
        generation if generation == "none" else generation.upper(),
        _pins(matrix, suite, pins),
        "yes" if suite.context_parallel else "no",
        [Code(path) for path in suite.owned_tests],
        phrases.tiers(matrix.when(suite)),
    ]


def _pins(matrix: Matrix, suite: Suite, pins: Pins) -> list[Line]:
    lines: list[Line] = []
    for name in suite.environment:
        for variant in matrix.environments[name].variants or [None]:
            environment = matrix.for_variant(variant).environments[name]
            pinned = pins[environment.label]
            found = ["not locked"] if pinned is None else phrases.versions(pinned)
            named = variant or len(suite.environment) > 1
            lines += [f"{environment.label}: {', '.join(found)}".removesuffix(": ")] if named else found
    return lines
