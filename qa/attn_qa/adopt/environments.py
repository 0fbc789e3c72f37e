"""One environment: its record in the matrix, and its files in envs/."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.adopt.extras import Needs
from attn_qa.adopt.files import without_empty
from attn_qa.adopt.notes import listed
from attn_qa.adopt.pins import FA4_STACK, origin, torch_lines, torch_version
from attn_qa.adopt.project import Project
from attn_qa.adopt.python_version import OWN_PYTHON
from attn_qa.adopt.requirement_files import as_line
from attn_qa.adopt.stack import pinned
from attn_qa.adopt.supply import PACKAGES, Supply
from attn_qa.adopt.testfile import TestFile
from attn_qa.errors import QaError
from attn_qa.matrix import Generation
from attn_qa.model.kernel import GENERATIONS

CONSTRAINTS = "constraints.in"


@dataclass(frozen=True)
class Draft:
    record: dict[str, Any]
    needs: Needs
    files: dict[str, str]  # By their names in envs/.


def draft(
    project: Project,
    name: str,
    generation: Generation,
    supplies: Mapping[Generation, Supply],
    tests: Sequence[TestFile],
) -> Draft:
    own: list[Generation] = [] if generation == "none" else [generation]
    alongside = _alongside(project, name, generation, tests) if "fa2" in supplies else []
    held = [supplies[each] for each in (*own, *alongside)]
    kernels = [PACKAGES[each] for each in (*own, *alongside) if "hub_kernel" not in supplies[each].fields]
    needs = Needs(project, name, kernels, tests)
    present = {*(item.name for item in needs.requirements), *project.stack.locked}
    record: dict[str, Any] = {
        "generation": generation,
        "alongside": alongside,
        "python": project.python if project.python != OWN_PYTHON or project.choices.python_version else None,
        **_own_code(project, tests),
        **{key: value for each in held for key, value in each.fields.items()},
        "external": [each.external for each in held if each.external],
        "exclude": sorted(present.intersection(GENERATIONS) - {*kernels, project.declared.name}),
    }
    supplied = [line for each in held for line in each.lines]
    files = {}
    if project.uses_uv_lock:
        record |= _from_uv_lock(project, needs, supplied)
    else:
        files = _own_files(project, name, generation, needs, supplied)
        if project.building.installed and project.declared.name:
            record["exclude"].append(project.declared.name)  # Or a dependency on it would bring the index's.
        if any("cutlass-dsl[cu13]" in line for line in supplied):
            record["exclude"].append("nvidia-cutlass-dsl-libs-cu12")
    return Draft(without_empty(record), needs, files)


def _alongside(
    project: Project, name: str, generation: Generation, tests: Sequence[TestFile]
) -> list[Generation]:
    """FA2, where code that runs FA3, or no kernel, cannot be imported without it."""
    needing = [str(test.path) for test in tests if "fa2" in test.requires]
    if generation == "fa3":
        needing = sorted(project.sources.fa2_through) or needing
    if not needing or generation == "fa2" or project.choices.generations == ["none"]:
        return []
    if generation == "fa4":
        project.notes.needed.append(
            f"FA2 and FA4 cannot share a venv, and these import both: {listed(needing)}."
        )
        return []
    project.notes.decided.append(f"{name} has FA2 alongside, as {listed(needing, 1)} cannot load without it.")
    return ["fa2"]


def _own_code(project: Project, tests: Sequence[TestFile]) -> dict[str, Any]:
    if project.building.installed:
        return {"project": "editable"}
    if (project.tree.root / "src").is_dir():
        return {"variables": {"PYTHONPATH": ".:src"}}
    # pytest is started so that it finds the checkout. A script is not.
    return {"variables": {"PYTHONPATH": "."}} if any(test.is_program for test in tests) else {}


def _from_uv_lock(project: Project, needs: Needs, supplied: Sequence[str]) -> dict[str, Any]:
    notes, declared = project.notes, project.declared
    notes.decided.append("The venvs are built from your uv.lock, so they hold your own versions and sources.")
    default = declared.uv.get("default-groups", ["dev"])
    named = declared.groups if default == "all" else {canonicalize_name(name) for name in default}
    default = [name for name in declared.groups if name in named]
    further = [name for name in needs.groups if name not in default]
    if further:
        notes.decided.append(
            f"A plain `uv sync` leaves out the group {listed(further)}, which the tests need."
        )
    if "pytest" in needs.undeclared:
        notes.decided.append(
            "Your uv.lock has no pytest, so the matrix adds it. `uv add --dev pytest` would too."
        )
    chosen = [str(item) for item in project.choices.packages if item.name not in GENERATIONS]
    # The dependencies of a locked FA2 or FA3 come with it.
    lines = supplied if not project.stack.locked.keys() & set(needs.kernels) else []
    names = {item.name for item in needs.requirements}
    return {
        "uv_lock": "uv.lock",
        "extras": needs.extras,
        "dependency_groups": [*default, *further] if further else None,
        "members": project.stack.members if needs.all_members else None,
        "add": [line for line in dict.fromkeys([*chosen, *lines, *needs.undeclared]) if line not in names],
    }


def _own_files(
    project: Project, name: str, generation: Generation, needs: Needs, supplied: Sequence[str]
) -> dict[str, str]:
    declared, stack, chosen = project.declared, project.stack, project.choices.packages
    handled = {"torch", *GENERATIONS, *(FA4_STACK if generation == "fa4" else ())}
    lines = torch_lines(project)
    reason = origin(torch_version(project) or stack.requirements("torch") or stack.direct("torch"))
    project.notes.decided.append(f"{lines[0]}, {reason}. --package torch==VERSION names another.")
    lines += [*supplied, *(as_line(item) for item in chosen if item.name not in handled)]
    handled |= {item.name for item in chosen}
    requirements = [stack.at_locked_commit(item) for item in needs.requirements if item.name not in handled]
    lines += [*map(as_line, requirements), *declared.listed.lines, *_indexes(project, needs)]
    lines += [_as_recipes_do(project, package) for package in needs.undeclared if package not in handled]
    files = {}
    if constraints := _constraints(project, handled | {item.name for item in requirements if item.url}):
        files[CONSTRAINTS] = _text(constraints)
        lines.append(f"-c {CONSTRAINTS}")
    return files | {f"{name}.in": _text(lines)}


def _as_recipes_do(project: Project, package: str) -> str:
    """A package that the project does not declare may still have a version in its CI or Dockerfile."""
    if direct := project.stack.direct(package):
        return as_line(direct)
    found = project.stack.version(package) if project.stack.in_recipes(package) else None
    return f"{package}=={found.version}" if found else package


def _indexes(project: Project, needs: Needs) -> Iterator[str]:
    """Locking follows uv's sources by itself, but has to be told which extra's index is meant."""
    stack = project.stack
    for name in dict.fromkeys(item.name for item in needs.requirements):
        for source in project.declared.uv_settings.sources.get(name, ()):
            if source.condition in (None, *needs.extras, *needs.groups) and source.problem:
                raise QaError(f"{source.problem}. If it is in a submodule, run `git submodule update --init`")
            if source.index and source.condition in (*needs.extras, *needs.groups):
                yield f"--extra-index-url {source.index.url}"
        if index := project.declared.indexed.get(name):
            if name not in stack.locked and not any(map(pinned, stack.requirements(name))):
                raise QaError(
                    f"{name} comes from {index} at no exact version, so a namesake on another index could "
                    "take its place. Run `poetry lock` first"
                )
            yield f"--extra-index-url {index}"


def _constraints(project: Project, apart: set[str]) -> list[str]:
    stack = project.stack
    pins = [
        Requirement(f"{name}=={packages[0]['version']}")
        for name, packages in stack.locked.items()
        if len(packages) == 1 and "version" in packages[0] and name not in apart
    ]
    if pins:
        project.notes.decided.append(f"envs/{CONSTRAINTS} keeps the versions in your {stack.lock}.")
    return [str(item) for item in (*project.declared.listed.constraints, *pins) if item.name not in apart]


def _text(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))
