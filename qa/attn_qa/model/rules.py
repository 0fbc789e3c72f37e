"""The rules that span records: names that must exist, and who may own what."""

import difflib
from collections.abc import Iterable, Iterator

from attn_qa.model.environment import Environment
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import Suite

Location = tuple[str | int, ...]
Violation = tuple[Location, str]

RESERVED_TARGETS = ("here", "table")
_LISTED_CHOICES = 25


def choices(found: object, accepted: Iterable[str]) -> str:
    """Say what would be accepted in place of `found`, with the nearest spelling."""
    by_lower_case = {name.lower(): name for name in accepted}
    names = list(by_lower_case.values())
    listed = ", ".join(names[:_LISTED_CHOICES]) + (", ..." if len(names) > _LISTED_CHOICES else "")
    nearest = difflib.get_close_matches(str(found).lower(), by_lower_case, n=1)
    guess = f" (did you mean {by_lower_case[nearest[0]]}?)" if nearest else ""
    return f"expected one of: {listed or 'nothing, as none is defined'}{guess}"


def violations(matrix: Matrix) -> Iterator[Violation]:
    for section in ("architectures", "environments", "suites"):
        yield from _names_alike(section, getattr(matrix, section))
    for name, architecture in matrix.architectures.items():
        if architecture.has_runner and "none" in map(str.lower, architecture.labels):
            yield ("architectures", name, "runner"), "expected labels, or `none` alone and in lower case"
    for name, environment in matrix.environments.items():
        for field, message in _environment(environment):
            yield ("environments", name, *field), message
    for name, suite in matrix.suites.items():
        dangling = list(_dangling_names(matrix, suite))
        for field, message in dangling or (*_ownership(matrix, suite), *_suite(matrix, suite)):
            yield ("suites", name, *field), message


def _names_alike(section: str, names: Iterable[str]) -> Iterator[Violation]:
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.lower(), name)) != name:
            yield (section, name), f"differs from {first} only in letter case; files are named after both"


def _environment(environment: Environment) -> Iterator[Violation]:
    if environment.extras and not environment.uv_lock:
        yield ("extras",), "extras come from a uv.lock; add `uv_lock`, or remove them"
    for index, external in enumerate(environment.external):
        if external.index and external.sdist:
            yield ("external", index), "has both `index` and `sdist`; expected at most one"
        if external.name in (other.name for other in environment.external[:index]):
            yield ("external", index), f"{external.name} is listed twice; expected each package once"


def _dangling_names(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    references: list[tuple[Location, str, Iterable[str], Iterable[str]]] = [
        (("level",), "level", [suite.level], matrix.levels),
        (("environment",), "environment", suite.environment, matrix.environments),
        (("architectures",), "architecture", suite.architectures, matrix.architectures),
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
        if kernel not in (generation, "cudnn"):
            yield ("witness",), f"{kernel} cannot run in a suite of generation {generation}; expected cudnn"


def _suite(matrix: Matrix, suite: Suite) -> Iterator[Violation]:
    if suite.name in RESERVED_TARGETS:
        yield (), f"nox already has a target named {suite.name}; expected another name"
    if not suite.tests and not (suite.steps and all(step.tests for step in suite.steps)):
        yield ("tests",), "missing; expected tests for the suite, or for each of its steps"
    if suite.tests and suite.steps and all(step.tests for step in suite.steps):
        yield ("tests",), "would never run, as every step has its own; add a step with none, or remove them"
    for name in suite.environment:
        if not suite.steps_in(name):
            yield ("environment",), f"no step runs in {name}; expected a step for each environment"
    if suite.launches_nothing and (suite.witness or "directions" in suite.model_fields_set):
        yield ("launches_nothing",), "contradicts `witness` and `directions`; expected one or the other"
    if suite.gpus > 1 and not matrix.needs_gpu(suite):
        yield ("gpus",), "needs a `capability` in each of the suite's architectures"
