"""What a matrix may no longer test, or now lets through, compared with its base. No file is read here."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet

from attn_qa.gate.changes import changes, is_upgrade
from attn_qa.matrix import Architecture, Environment, Matrix, Step, Suite
from attn_qa.model import globs
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.skips import is_allowed
from attn_qa.model.suite import FLOORS
from attn_qa.report import phrases

# pytest's defaults. It runs a file or folder that they pass over only when that is named.
_TEST_FILES = ("test_*.py", "*_test.py")
_PASSED_OVER = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv")

Versions = Mapping[str, str]


def losses(base: Matrix, head: Matrix) -> list[str]:
    found = [*changes("", base, head), *changes("ci.", base.ci, head.ci)]
    for name, old in base.suites.items():
        if (new := head.suites.get(name)) is None:
            found.append(f"{name}: the suite is dropped")
            continue
        for compare in (_machines, _paths, _scope, _strictness):
            found += (f"{name}: {loss}" for loss in compare(base, old, head, new))
        found += changes(f"{name}: ", old, new)
        found += changes(f"levels.{new.level}.", base.levels[old.level], head.levels[new.level])
    for name, architecture in base.architectures.items():
        # Those of no suite too, since a test's marker can name one.
        if name in head.architectures:
            found += _capability(architecture, head.architectures[name])
    for name in kept_environments(base, head):
        found += _environment(base.environments[name], head.environments[name], base.ci.python)
    for name, family in base.kernels.items():
        kept = head.kernels.get(name)
        found += changes(f"kernels.{name}.", family, kept) if kept else [f"kernels.{name} is dropped"]
    for folder in base.test_folders:
        if not within(folder, head.test_folders):
            found.append(f"test_folders: {folder} is dropped, so its files need no suite")
    found += (f"ci.checks: {target} is dropped" for target in base.ci.checks if target not in head.ci.checks)
    if more := _no_longer_matched(head.ci.ignore_paths, base.ci.ignore_paths):
        found.append(f"ci.ignore_paths: more changes may go untested: {', '.join(more)}")
    return list(dict.fromkeys(found))


def kept_environments(base: Matrix, head: Matrix) -> list[str]:
    """Those that a suite of the base used, and that still exist."""
    used = dict.fromkeys(name for suite in base.suites.values() for name in suite.environment)
    return [name for name in used if name in head.environments]


def successors(old: Environment, new: Environment) -> Iterator[tuple[str | None, list[str | None]]]:
    """Each old variant, with the new ones that have all its versions. There may be more axes now."""
    for name, versions in _variants(old).items():
        yield name, [other for other, held in _variants(new).items() if versions.items() <= held.items()]


def _variants(environment: Environment) -> dict[str | None, Versions]:
    return dict(environment.variants.items()) or {None: {}}


def _environment(old: Environment, new: Environment, default_python: str) -> Iterator[str]:
    place = f"environments.{old.name}"
    yield from changes(f"{place}.", old, new)
    before, after = ({each.name: each for each in record.external} for record in (old, new))
    for name in before | after:
        if name in before and name in after:
            yield from changes(f"{place}.external.{name}.", before[name], after[name])
        else:
            yield f"{place}.external: {name} is {'dropped' if name in before else 'added'}"
    for variant, others in successors(old, new):
        was = _chosen_versions(old, variant, default_python)
        moves = [list(_moves(was, _chosen_versions(new, other, default_python))) for other in others]
        for loss in min(moves, key=len, default=[f"the variant {variant} is dropped"]):
            yield f"{place}: {loss}"


def _chosen_versions(environment: Environment, variant: str | None, default_python: str) -> Versions:
    """Those that the matrix chooses, and not the lock."""
    chosen = {"python": environment.python or default_python}
    chosen |= {external.name: external.version for external in environment.external}
    return {name: _variants(environment)[variant].get(name, version) for name, version in chosen.items()}


def _moves(old: Versions, new: Versions) -> Iterator[str]:
    for name, version in old.items():
        now = new.get(name, version)
        if now != version and (name == "python" or not is_upgrade(version, now)):
            yield f"{name} changes from {version} to {now}"


def _machines(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    for name in old.architectures:
        if name in new.architectures:
            yield from _architecture(base.architectures[name], head.architectures[name])
        else:
            yield f"the architecture {name} is dropped"
    if new.gpus < old.gpus:
        yield f"gpus falls from {old.gpus} to {new.gpus}"
    when = head.when(new)
    for trigger in base.when(old):
        if trigger not in when and not (trigger == "label" and "pull_request" in when):
            yield f"it no longer runs on {trigger}"
    before, after = (
        {name for name, suites in m.ci.secrets.items() if old.name in suites} for m in (base, head)
    )
    if before != after:  # They are variables of its tests.
        yield f"its secrets change: {', '.join(sorted(before ^ after))}"


def _paths(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    if "pull_request" in head.when(new) and not new.paths:
        return
    if "pull_request" in base.when(old) and not old.paths:
        if new.paths:
            yield f"it ran on every pull request, and now only on those that change {', '.join(new.paths)}"
    elif lost := _no_longer_matched(old.paths, new.paths):
        yield f"its paths are narrowed: {', '.join(lost)}"


def _no_longer_matched(old: tuple[str, ...], new: tuple[str, ...]) -> list[str]:
    """The globs that could make `new` miss a file of `old`'s: one that is gone, or a `!` that bites more."""
    kept = [glob for glob in new if not glob.startswith("!")]
    lost: list[str] = []
    for place, glob in enumerate(old):
        if glob.startswith("!"):
            continue
        out = [each for each in old[place:] if each.startswith("!")]
        exceptions = [
            [later for later in new[new.index(wide) :] if later.startswith("!") and later not in out]
            for wide in kept
            if globs.covers(wide, glob)
        ]
        lost += sorted(exceptions, key=len)[0] if exceptions else [glob]
    return list(dict.fromkeys(lost))


def _capability(old: Architecture, new: Architecture) -> Iterator[str]:
    if SpecifierSet(old.capability or "") != SpecifierSet(new.capability or ""):
        before, after = (f"capability {old.capability}" if old.capability else "no GPU"), new.capability
        yield f"{old.name} changes from {before} to {after or 'no GPU'}"


def _architecture(old: Architecture, new: Architecture) -> Iterator[str]:
    if not old.has_runner:  # The other fields describe jobs, and it had none.
        return
    # The gate checks each result's GPUs, so another runner is the same machine where only one kind fits.
    one_kind = re.fullmatch(r"==\d+\.\d+", str(SpecifierSet(old.capability or "")))
    if not new.has_runner:
        yield f"the architecture {old.name} no longer has a runner"
    elif (old.group, set(old.labels)) != (new.group, set(new.labels)) and not one_kind:
        yield f"{old.name} moves from the runner {phrases.runner(old)} to {phrases.runner(new)}"
    yield from changes(f"architectures.{old.name}.", old, new)


def _scope(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    if base.generation(old) != head.generation(new):
        yield f"its generation changes from {base.generation(old)} to {head.generation(new)}"
    if old.context_parallel and not new.context_parallel:
        yield "it no longer tests context parallelism"
    may_share = new.gpus > 1 and "shared_gpu" in head.permitted_concessions(new)
    if new.context_parallel and not old.context_parallel and old.gpus > 1 and may_share:
        yield "as a context parallel suite it may now share GPUs"
    for name in old.environment:
        if name not in new.environment:
            yield f"the environment {name} is dropped"
            continue
        before, after = runs_of(base, old, name), runs_of(head, new, name)
        if len(after) < len(before):
            yield f"its steps in {name} fall from {len(before)} to {len(after)}"
        for step in before:
            yield from _run(step, after, name)


def runs_of(matrix: Matrix, suite: Suite, environment: str) -> list[Step]:
    shared = matrix.environments[environment].variables
    return [
        step.model_copy(update={"variables": shared | step.variables}) for step in suite.steps_in(environment)
    ]


def _run(old: Step, runs: list[Step], environment: str) -> Iterator[str]:
    """Each of its tests must still run with the same settings, in whichever step."""
    for test in old.tests or (None,):
        holders = [run for run in runs if test is None or within(test, run.tests or ())]
        differences = [list(setting_changes(old, run, environment)) for run in holders]
        yield from min(differences, key=len, default=[f"{test} no longer runs in {environment}"])


def setting_changes(old: Step, new: Step, environment: str) -> Iterator[str]:
    # An argument may add tests or leave them out, and a plugin can bring its own, so none is trusted.
    if old.args != new.args:
        before, after = (shlex.join(step.args) or "none" for step in (old, new))
        yield f"its arguments in {environment} change from {before} to {after}"
    if changed := sorted({name for name, _ in old.variables.items() ^ new.variables.items()}):
        yield f"its variables change in {environment}: {', '.join(changed)}"
    yield from changes(f"in {environment}, ", old, new)


def _strictness(base: Matrix, old: Suite, head: Matrix, new: Suite) -> Iterator[str]:
    for floor in FLOORS:
        if getattr(new, floor) < getattr(old, floor):
            yield f"{floor} falls from {getattr(old, floor)} to {getattr(new, floor)}"
    for reason in new.allowed_skips:
        if reason not in old.allowed_skips and not is_allowed(reason, old.allowed_skips):
            yield f"a new skip is allowed: {reason}"
    for words in new.allowed_unverified:
        if not is_allowed(words, old.allowed_unverified):
            yield f"more may go unverified: {words}"
    for kind in sorted(head.permitted_concessions(new) - base.permitted_concessions(old)):
        yield f"a new concession is permitted: {kind}"
    before, after = base.witnessed_kernels(old), head.witnessed_kernels(new)
    for kernel in before:
        for direction in old.directions:
            if kernel not in after or direction not in new.directions:
                yield f"{kernel} {direction} no longer has to be witnessed"
    if before and after and before[0] != after[0]:
        yield f"min_calling now counts calls of {after[0]}, not of {before[0]}"
    for kernel in after:
        if kernel in GENERATIONS.values() and kernel not in (*before, head.generation(new)):
            yield f"its tests may now call {kernel}"


def within(test: str, owned: tuple[str, ...]) -> bool:
    file = PurePosixPath(test.partition("::")[0])
    return any(
        test == other or test.startswith((f"{other}::", f"{other}[")) or _found_under(file, other)
        for other in owned
    )


def _found_under(path: PurePosixPath, folder: str) -> bool:
    if not path.is_relative_to(folder) or (path.suffix and not any(map(path.match, _TEST_FILES))):
        return False
    names = map(PurePosixPath, path.relative_to(folder).parts)
    return not any(name.match(pattern) for name in names for pattern in _PASSED_OVER)
