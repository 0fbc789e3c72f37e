"""What a matrix no longer tests, or now lets through, compared with its base."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.specifiers import SpecifierSet

from attn_qa import repository
from attn_qa.matrix import Matrix, MatrixError, Suite, loads


@dataclass(frozen=True)
class Coverage:
    losses: tuple[str, ...]
    label: str  # The one that approves them.


def since(matrix: Matrix, revision: str | None, workflow: Path) -> Coverage:
    try:
        base = None if revision is None else _base(matrix, revision, workflow)
    except MatrixError as error:
        doubt = f"the base's matrix cannot be read, so a loss cannot be ruled out: {error}"
        return Coverage((doubt,), matrix.ci.coverage_label)
    if base is None:
        return Coverage((), matrix.ci.coverage_label)
    # The base's label, or a pull request could name one that it already has.
    return Coverage(tuple(losses(base, matrix)), base.ci.coverage_label)


def _base(matrix: Matrix, revision: str, workflow: Path) -> Matrix | None:
    """None only for the pull request that brings attn-qa in."""
    root, folder = repository.locate(matrix)
    name = matrix.path.name
    if (text := repository.file_at(matrix, revision, root / folder / name)) is not None:
        return loads(text, name)
    if repository.file_at(matrix, revision, workflow) is not None:
        raise MatrixError(f"the base has the workflow but no {name}; was the matrix renamed?")
    return None


def losses(base: Matrix, head: Matrix) -> Iterator[str]:
    for name, old in base.suites.items():
        if (new := head.suites.get(name)) is None:
            yield f"{name}: the suite is dropped"
            continue
        for compare in (_machines, _scope, _strictness):
            for loss in compare(base, old, head, new):
                yield f"{name}: {loss}"
    for folder in base.test_folders:
        if not _within(folder, head.test_folders):
            yield f"test_folders: {folder} is dropped, so its files need no suite"
    for target in base.ci.checks:
        if target not in head.ci.checks:
            yield f"ci.checks: {target} is dropped"


def _machines(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    for name in old.architectures:
        if name not in new.architectures:
            yield f"the architecture {name} is dropped"
            continue
        before, after = base.architectures[name], head.architectures[name]
        if before.has_runner and not after.has_runner:
            yield f"the architecture {name} no longer has a runner"
        if before.capability and SpecifierSet(before.capability) != SpecifierSet(after.capability or ""):
            yield f"{name} changes from capability {before.capability} to {after.capability or 'no GPU'}"
    if new.gpus < old.gpus:
        yield f"gpus falls from {old.gpus} to {new.gpus}"
    when = head.when(new)
    for trigger in base.when(old):
        if trigger not in when and not (trigger == "label" and "pull_request" in when):
            yield f"it no longer runs on {trigger}"


def _scope(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    if base.generation(old) != head.generation(new):
        yield f"its generation changes from {base.generation(old)} to {head.generation(new)}"
    if old.context_parallel and not new.context_parallel:
        yield "it no longer tests context parallelism"
    for environment in old.environment:
        if environment not in new.environment:
            yield f"the environment {environment} is dropped"
            continue
        before, after = old.steps_in(environment), new.steps_in(environment)
        if len(after) < len(before):
            yield f"its steps in {environment} fall from {len(before)} to {len(after)}"
        kept = tuple(path for step in after for path in step.tests or ())
        for path in dict.fromkeys(path for step in before for path in step.tests or ()):
            if not _within(path, kept):
                yield f"{path} no longer runs in {environment}"
        # pytest has many ways to collect less (--ignore, -o, -c, a plugin's own), so none is trusted.
        known = {argument for step in before for argument in step.args}
        for argument in dict.fromkeys(argument for step in after for argument in step.args):
            if argument not in known:
                yield f"pytest gets the new argument {argument} in {environment}"
        # Variables choose backends, sizes and pytest's options, so a change can test less.
        settings, changed = _variables(head, new, environment), set[str]()
        for setting in _variables(base, old, environment):
            changed.update(name for name, _ in min((setting ^ other for other in settings), key=len))
        if changed:
            yield f"its variables change in {environment}: {', '.join(sorted(changed))}"


def _variables(matrix: Matrix, suite: Suite, environment: str) -> list[set[tuple[str, str]]]:
    """Those of each step."""
    shared = matrix.environments[environment].variables
    return [set((shared | step.variables).items()) for step in suite.steps_in(environment)]


def _strictness(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    if new.min_passed < old.min_passed:
        yield f"min_passed falls from {old.min_passed} to {new.min_passed}"
    for reason in new.allowed_skips:
        if not any(allowed in reason for allowed in old.allowed_skips):
            yield f"a new skip is allowed: {reason}"
    for kind in sorted(head.permitted_concessions(new) - base.permitted_concessions(old)):
        yield f"a new concession is permitted: {kind}"
    for kernel in base.witnessed_kernels(old):
        for direction in old.directions:
            if kernel not in head.witnessed_kernels(new) or direction not in new.directions:
                yield f"{kernel} {direction} no longer has to be witnessed"


def _within(test: str, owned: tuple[str, ...]) -> bool:
    file = PurePosixPath(test.partition("::")[0])
    return any(
        test == other or test.startswith(f"{other}::") or file.is_relative_to(other) for other in owned
    )
