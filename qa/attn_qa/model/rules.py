"""The rules that span records: names that must exist, and who may own what."""

from collections.abc import Iterable, Iterator

from attn_qa.model import environment_rules
from attn_qa.model.kernel import GENERATIONS, RESERVED
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import FLOORS, Suite
from attn_qa.model.violation import Location, Violation, choices
from attn_qa.witness.families import SUBJECTS

RESERVED_TARGETS = ("here", "table")
_NOT_WITH_FUZZ = (
    *("tests", "steps", "command", "args", "shards", "allowed_skips", "verify", "context_parallel"),
    *("launches_nothing", *FLOORS),
)


def violations(matrix: Matrix) -> Iterator[Violation]:
    for section in ("architectures", "environments", "suites"):
        yield from _names_alike(section, getattr(matrix, section))
    for name, architecture in matrix.architectures.items():
        if architecture.has_runner and "none" in map(str.lower, architecture.labels):
            yield ("architectures", name, "runner"), "expected labels, or `none` alone and in lower case"
    for name, environment in matrix.environments.items():
        for field, message in environment_rules.violations(environment):
            yield ("environments", name, *field), message
    for name in matrix.kernels.keys() & RESERVED:
        yield ("kernels", name), f"{name} is built in; expected another name"
    for secret, suites in matrix.ci.secrets.items():
        for name in suites:
            if name not in matrix.suites:
                yield ("ci", "secrets", secret), f"no suite is named {name}; {choices(name, matrix.suites)}"
    for name, suite in matrix.suites.items():
        dangling = list(_dangling_names(matrix, suite))
        for field, message in dangling or (
            *_ownership(matrix, suite),
            *_suite(matrix, suite),
            *_fuzz(matrix, suite),
        ):
            yield ("suites", name, *field), message


def _names_alike(section: str, names: Iterable[str]) -> Iterator[Violation]:
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.lower(), name)) != name:
            yield (section, name), f"differs from {first} only in letter case; files are named after both"


def _dangling_names(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    references: list[tuple[Location, str, Iterable[str], Iterable[str]]] = [
        (("level",), "level", [suite.level], matrix.levels),
        (("environment",), "environment", suite.environment, matrix.environments),
        (("architectures",), "architecture", suite.architectures, matrix.architectures),
        (("witness",), "kernel", suite.witness, matrix.families),
    ]
    for index, step in enumerate(suite.steps):
        field = ("steps", index, "environment")
        references.append((field, "environment of this suite", step.environment or (), suite.environment))
    for location, kind, names, known in references:
        for name in names:
            if name not in known:
                yield location, f"no {kind} is named {name}; {choices(name, known)}"


def _ownership(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    level, generation = matrix.levels[suite.level], matrix.generation(suite)
    generations = {name: matrix.environments[name].generation for name in suite.environment}
    if len(set(generations.values())) > 1:
        found = ", ".join(f"{name} is {generation}" for name, generation in generations.items())
        yield ("environment",), f"{found}; expected one generation in a suite"
    if generation not in level.generations:
        allowed = ", ".join(level.generations)
        yield ("environment",), f"{level.name} may not use {generation}; its generations are: {allowed}"
    elif generation == "fa4" and suite.context_parallel and not level.fa4_with_cp:
        message = f"FA4 may not meet context parallelism; set levels.{level.name}.fa4_with_cp to allow it"
        yield ("context_parallel",), message
    for kernel in suite.witness:
        beside = all(kernel in matrix.environments[name].alongside for name in suite.environment)
        if kernel in GENERATIONS.values() and kernel != generation and not beside:
            expected = f"another kernel, such as cudnn, or `alongside: [{kernel}]` in its environment"
            yield (
                ("witness",),
                f"{kernel} cannot run in a suite of generation {generation}; expected {expected}",
            )
    for kernel in matrix.witnessed_kernels(suite):
        for direction in suite.directions:
            if not getattr(matrix.families[kernel], direction):
                yield (
                    ("directions",),
                    f"{kernel} has no {direction} entry point, so it cannot be witnessed so",
                )
    if len({tuple(matrix.environments[name].variants) for name in suite.environment} - {()}) > 1:
        yield ("environment",), "these vary in different ways; expected the same `vary` in each that has one"


def _suite(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    if suite.name in RESERVED_TARGETS:
        yield (), f"nox already has a target named {suite.name}; expected another name"
    if not all(step.tests or step.command for name in suite.environment for step in suite.steps_in(name)):
        yield ("tests",), "missing; expected tests for the suite, or for each of its steps, or a command"
    if suite.command and suite.steps and all(step.command for step in suite.steps):
        yield ("command",), "would never run, as every step has its own; add a step with none, or remove it"
    if suite.shards > 1 and (suite.command or any(step.command for step in suite.steps)):
        yield ("shards",), "a command is one test and cannot be divided; expected pytest runs alone"
    for floor in () if matrix.witnessed_kernels(suite) else FLOORS[1:]:
        if getattr(suite, floor) > 1:
            yield (floor,), "the suite has no kernel to call; expected a generation or `witness`"
    if suite.tests and suite.steps and all(step.tests for step in suite.steps):
        yield ("tests",), "would never run, as every step has its own; add a step with none, or remove them"
    for name in suite.environment:
        if not suite.steps_in(name):
            yield ("environment",), f"no step runs in {name}; expected a step for each environment"
    if suite.launches_nothing and (suite.witness or "directions" in suite.model_fields_set):
        yield ("launches_nothing",), "contradicts `witness` and `directions`; expected one or the other"
    if suite.gpus > 1 and not matrix.needs_gpu(suite):
        yield ("gpus",), "needs a `capability` in each of the suite's architectures"


def _fuzz(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    if suite.fuzz is None:
        if suite.allowed_faults:
            yield ("allowed_faults",), "has no effect; expected `fuzz` too"
        return
    for field in _NOT_WITH_FUZZ:
        if getattr(suite, field) != Suite.model_fields[field].default:
            yield (field,), "has no place in a search; expected either it or `fuzz`"
    if len(suite.environment) > 1:
        yield ("environment",), "a search runs in one environment; expected a suite for each"
    if suite.fuzz >= suite.timeout:
        yield ("fuzz",), f"expected fewer seconds than its timeout, {suite.timeout}"
    if not matrix.searched_kernels(suite):
        yield ("fuzz",), "the suite has no kernel to search; expected a generation or `witness`"
    devices = {"cuda" if matrix.architectures[name].needs_gpu else "cpu" for name in suite.architectures}
    for kernel in matrix.searched_kernels(suite):
        if kernel not in SUBJECTS or kernel in matrix.kernels:
            yield (
                ("witness",),
                f"{kernel} cannot be searched; {choices(kernel, SUBJECTS.keys() - matrix.kernels)}",
            )
        elif not devices.issubset(SUBJECTS[kernel].devices):
            yield (
                ("architectures",),
                f"{kernel} can be searched only on a GPU; expected a `capability` in each",
            )
