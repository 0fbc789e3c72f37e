"""Turn an existing environment into a locked one that holds what its runs used."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from attn_qa import files
from attn_qa.adopt import building
from attn_qa.adopt.declared.dependencies import read_declared
from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.proposal import FA4_STACK, lines_text, without_empty
from attn_qa.adopt.seen import commands, packages
from attn_qa.adopt.seen.reports import Run
from attn_qa.adopt.tree import Tree
from attn_qa.envs.lock import locks
from attn_qa.envs.lock.lockfile import Pin
from attn_qa.envs.lock.resolve import write_lock
from attn_qa.errors import QaError
from attn_qa.installed import markers_for
from attn_qa.matrix import Matrix, choices, editing, load, loads
from attn_qa.model.kernel import GENERATIONS

_SHARING_FILES = {"fa2": "fa4", "fa4": "fa2"}


def environment_of(matrix: Matrix, run: Run, named: Sequence[str]) -> str:
    """The existing environment that a run stands for."""
    existing = {name: each for name, each in matrix.environments.items() if each.existing}
    for name in named:
        if name not in existing:
            raise QaError(f"no environment with `existing: true` is named {name}; {choices(name, existing)}")
    alike = [name for name in named or existing if existing[name].generation == run.generation]
    if len(alike) != 1:
        raise QaError(
            f"{run.file} ran generation {run.generation}, which is that of {len(alike)} existing environments"
            + (f". Name one of {listed(alike)} before --from" if alike else "")
        )
    return alike[0]


def lock(
    path: Path, name: str, runs: Sequence[Run], chosen: Sequence[Requirement], notes: Notes, *, network: bool
) -> list[Path]:
    """Returns the files that it wrote. The matrix changes last, so a failure leaves all as it was."""
    before = load(path)
    text, lines, versions = _draft(editing.read_text(path), before, name, runs, chosen, notes)
    matrix, written = loads(text, path), []
    if lines is not None:
        setup_cfg = building.setup_cfg(Tree(matrix.root))
        written = [matrix.root / "envs" / f"{name}.in", locks.own_lock_path(matrix, name)]
        if os.path.lexists(written[0]):
            raise QaError(f"{written[0]} would be lost. Remove it, or remove `existing` and lock that")
        files.write(written[0], lines_text(lines), building.NAMED)
        seen = [Pin(each, f"{each}=={version}", version) for each, version in versions.items()]
        try:
            write_lock(matrix, name, prefer=seen, external_indexes=network)
        except BaseException:
            files.delete(written[0], building.NAMED)
            raise
        building.add_to_setup_cfg(matrix.root, setup_cfg, notes)
    files.write(path, text, files.MATRIX)
    locked = locks.pinned_versions(matrix, name)
    unlike = [f"{each} {locked[each]}" for each in versions if locked.get(each) not in (None, versions[each])]
    if unlike:
        notes.needed.append(f"The lock of {name} differs from the run in {listed(unlike, 12)}.")
    return [*written, path]


def _draft(
    text: str, matrix: Matrix, name: str, runs: Sequence[Run], chosen: Sequence[Requirement], notes: Notes
) -> tuple[str, list[str] | None, dict[str, str]]:
    """The matrix's text, the lines of the `.in` unless a uv.lock serves, and the versions that were seen."""
    environment, first = matrix.environments[name], runs[0]
    for run in runs:
        if _versions(run) != _versions(first):
            raise QaError(f"{first.file} and {run.file} hold unlike packages; expected one environment")
    # FA4 runs inside FA2's package, which is then imported and not needed.
    rival = _SHARING_FILES.get(environment.generation)
    unwanted = {rival, environment.generation if environment.hub_kernel else None}
    left_out = {package for package, generation in GENERATIONS.items() if generation in unwanted}
    wanted = packages.wanted(runs, {each.name: each for each in chosen}, left_out)
    fields: dict[str, Any] = dict.fromkeys(["existing", "executable"])
    if rival in environment.alongside:
        fields["alongside"] = [each for each in environment.alongside if each != rival] or None
    own = {name: each.version for name, each in wanted.packages.items() if not each.url}
    notes.needed += _doubts(matrix, name, wanted)
    if from_uv := None if chosen else _from_uv_lock(text, matrix, name, fields, first, wanted):
        notes.decided.append(f"{name} is built from your uv.lock, which has the versions that the run used.")
        return from_uv, None, own
    departures = {"overrides": sorted(set(wanted.overrides)), "exclude": sorted(set(wanted.exclude))}
    groups = [list(FA4_STACK)] if wanted.packages.keys() >= set(FA4_STACK) else []
    fields |= without_empty({"external": wanted.external, **departures, "groups": groups})
    notes.decided.append(f"envs/{name}.in asks for the packages that the run used, at their versions.")
    return editing.set_environment(text, matrix.path, name, fields), wanted.lines, own


def _versions(run: Run) -> dict[str, str]:
    return {name: each.version for name, each in run.packages.items() if each != run.project}


def _from_uv_lock(
    text: str, matrix: Matrix, name: str, fields: dict[str, Any], run: Run, wanted: packages.Wanted
) -> str | None:
    """The matrix with the first choice of extras for which uv.lock gives what the run used."""
    tree = Tree(matrix.root)
    if not tree.has("uv.lock") or wanted.external:
        return None
    declared, markers = read_declared(tree, Notes()), markers_for(run.python.version)

    def is_installed(item: Requirement) -> bool:
        return item.name in run.packages or bool(item.marker and not item.marker.evaluate(markers))

    extras = [extra for extra, items in declared.extras.items() if all(map(is_installed, items))]
    groups = [group for group, items in declared.groups.items() if all(map(is_installed, items))]
    used = [each for each in wanted.packages.values() if each.used and each != run.project]
    for choice in ([], *([extra] for extra in extras), extras):
        selection = {"uv_lock": "uv.lock", "extras": choice or None, "dependency_groups": groups}
        edited = editing.set_environment(text, matrix.path, name, fields | selection)
        with contextlib.suppress(QaError):  # uv refuses extras that conflict.
            pins = locks.exported_lock(loads(edited, matrix.path), name).select(markers)
            if all(each.name in pins and pins[each.name].version in (None, each.version) for each in used):
                return edited
    return None


def _doubts(matrix: Matrix, name: str, wanted: packages.Wanted) -> Iterator[str]:
    if (python := matrix.environments[name].python) not in (None, matrix.ci.python):
        yield f"CI installs only Python {matrix.ci.python}. {name} needs python{python} on the runner's PATH."
    for external in wanted.external:
        if not external.keys() & {"wheel", "sdist"}:
            source = external.get("index", "its published sources, which take hours to build")
            yield (
                f"The run did not show where {external['name']} came from. The venv takes it from {source}. "
                "`attn-qa wheelhouse --adopt` puts your own wheel in its place."
            )
    from_conda = [each.name for each in wanted.packages.values() if each.used and each.installer == "conda"]
    if from_conda:
        yield f"conda built {listed(from_conda)}. The venv gets the same versions from your package index."
    for suite in matrix.suites.values():
        if name in suite.environment and commands.chooses_its_own_python(suite.command or ()):
            yield f"{suite.name}'s `command` chooses a Python of its own, and not the venv's. Change it."
