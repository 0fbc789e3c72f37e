"""Which suite owns which tests. Hardware and versions get tables of their own, so that each fits a page."""

from collections.abc import Iterator, Mapping

from attn_qa.matrix import Matrix, Suite
from attn_qa.report import phrases
from attn_qa.report.page import Cell, Code, Table

Pins = Mapping[str, Mapping[str, str] | None]  # By environment's label; None until it is locked.


def ownership_tables(matrix: Matrix, pins: Pins) -> list[Table]:
    return [
        Table(
            ("Suite", "Level", "Architectures", "Generation", "Tests owned", "Runs"),
            [_suite_row(matrix, suite) for suite in matrix.suites.values()],
        ),
        Table(("Architecture", "GPUs", "Compute capability", "In CI"), list(_architecture_rows(matrix))),
        Table(("Environment", "Suites", "Pinned versions"), list(_environment_rows(matrix, pins))),
    ]


def _suite_row(matrix: Matrix, suite: Suite) -> list[Cell]:
    generation = matrix.generation(suite)
    return [
        Code(suite.name),
        suite.level,
        ", ".join(suite.architectures),
        (generation if generation == "none" else generation.upper()) + ", with CP" * suite.context_parallel,
        [Code(path) for path in suite.owned_tests],
        phrases.when(matrix, suite),
    ]


def _architecture_rows(matrix: Matrix) -> Iterator[list[Cell]]:
    for name, record in matrix.architectures.items():
        capability = "no GPU" if record.capability is None else Code(record.capability)
        yield [
            name,
            record.gpus_in_words or "",
            capability,
            "covered" if record.has_runner else "not covered: no runner",
        ]


def _environment_rows(matrix: Matrix, pins: Pins) -> Iterator[list[Cell]]:
    for name, environment in matrix.environments.items():
        suites = [suite.name for suite in matrix.suites.values() if name in suite.environment]
        if not suites:
            continue
        for variant in environment.variants or [None]:
            label = matrix.for_variant(variant).environments[name].label
            pinned = pins.get(label)
            unlocked = "the machine's own" if environment.existing else "not locked"
            versions = unlocked if pinned is None else ", ".join(phrases.versions(pinned))
            yield [Code(label), [Code(suite) for suite in suites], versions]
