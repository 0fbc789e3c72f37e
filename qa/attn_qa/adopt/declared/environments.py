"""One environment: its record in the matrix, and its files in envs/."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from attn_qa.adopt.declared.dependencies import Requirements
from attn_qa.adopt.declared.project import Project
from attn_qa.adopt.declared.requirements import as_line
from attn_qa.adopt.declared.supply import PACKAGES, supply, torch_lines
from attn_qa.adopt.notes import listed
from attn_qa.adopt.proposal import OWN_PYTHON, lines_text, without_empty
from attn_qa.errors import QaError
from attn_qa.matrix import Generation, choices
from attn_qa.model.kernel import GENERATIONS


def draft(project: Project, name: str, generation: Generation) -> tuple[dict[str, Any], dict[str, str]]:
    """Its record, and its files by their names in envs/."""
    declared, supplied, chosen = project.declared, supply(project, generation), project.choices.packages
    kernels = [PACKAGES[generation]] if generation != "none" and "hub_kernel" not in supplied.fields else []
    extras, groups, needed = _needs(project, name, kernels)
    names = _names(needed)
    lines = [*supplied.lines, *(as_line(item) for item in chosen if item.name not in GENERATIONS)]
    lines += [each for each in ("pytest", *project.settings.plugins) if each not in names]
    record: dict[str, Any] = {
        "generation": generation,
        "python": project.python if project.python != OWN_PYTHON or project.choices.python_version else None,
        "project": None if project.obstacle else "editable",
        "variables": {"PYTHONPATH": ".:src"} if project.obstacle and project.tree.is_folder("src") else None,
        **supplied.fields,
        "exclude": sorted({*names, *project.locked}.intersection(GENERATIONS) - {*kernels, declared.name}),
    }
    parts = [f"{each['name']} {each['version']}" for each in record.get("external", ())]
    torch = torch_lines(project)[0] + ("" if project.version("torch") else " (you name no version)")
    parts += ["your uv.lock" if project.uses_uv_lock else torch, *supplied.lines[:1]]
    parts += [f"the extra {each}" for each in extras] + [f"the group {each}" for each in groups]
    project.notes.decided.append(f"{name} has {listed(parts, 12)}. --package and --extra change that.")
    if project.uses_uv_lock:
        record |= {"uv_lock": "uv.lock", "extras": extras, "dependency_groups": groups, "add": lines}
        return without_empty(record), {}
    # Or a dependency on the project would bring the index's.
    record["exclude"] += [declared.name] if declared.name and not project.obstacle else []
    record["exclude"] += ["nvidia-cutlass-dsl-libs-cu12"] if "dsl[cu13]" in str(lines) else []
    apart = {"torch", *GENERATIONS, *(item.name for item in chosen)}
    own = [item for item in needed if item.name not in apart]
    lines = [*torch_lines(project), *_own_lines(project, own, [*extras, *groups]), *lines]
    apart |= {item.name for item in own if item.url}
    pins = [str(item) for item in declared.constraints if item.name not in apart]
    pins += [f"{each}=={project.locked[each]['version']}" for each in sorted(project.locked_once - apart)]
    files = {"constraints.in": lines_text(pins)} if pins else {}
    return without_empty(record), files | {
        f"{name}.in": lines_text(lines + ["-c constraints.in"] * bool(pins))
    }


def _needs(project: Project, name: str, kernels: list[str]) -> tuple[list[str], list[str], Requirements]:
    """The extras and groups that are chosen, are for tests, or have its kernel; and all that they require."""
    declared = project.declared
    given = [text.rpartition("=") for text in project.choices.extras]
    extras = [str(canonicalize_name(extra)) for only, _, extra in given if only in ("", name)]
    for extra in extras:
        if extra not in declared.extras and not project.choices.uv_lock:
            raise QaError(
                f"--extra {extra}: the project has no such extra; {choices(extra, declared.extras)}"
            )
    usual = sorted({*declared.extras, *declared.groups} & {"test", "tests", "testing"}) or ["dev"]
    groups = [each for each in usual if each in declared.groups]
    extras += [each for each in usual if each in declared.extras and each not in groups]
    needed = [*declared.base, *(item for each in groups for item in declared.groups[each])]
    needed += [item for extra in extras for item in declared.extras.get(extra, ())]
    for item in needed:  # It grows, since `project[other]` stands for that other extra.
        included = map(canonicalize_name, item.extras if item.name == declared.name else ())
        for extra in sorted(set(included) - set(extras)):
            extras.append(extra)
            needed += declared.extras.get(extra, ())
    for package in {"torch", *kernels} - _names(needed + project.choices.packages):
        offers = [extra for extra, items in declared.extras.items() if package in _names(items)]
        if offers[1:] or (offers and package == "torch"):  # One extra's torch may be for other hardware.
            flag = f"--extra {name}=NAME chooses among {listed(offers, 8)}"
            raise QaError(f"{package} comes only through an extra. {flag}")
        extras += offers
        needed += [item for extra in offers for item in declared.extras[extra]]
    return list(dict.fromkeys(extras)), groups, [item for item in needed if item.name != declared.name]


def _names(requirements: Requirements) -> set[str]:
    return {item.name for item in requirements}


def _own_lines(project: Project, requirements: Requirements, conditions: list[str]) -> Iterator[str]:
    """Locking follows uv's sources by itself, but has to be told which extra's index is meant."""
    for item in requirements:
        commit = re.search(r"\b[0-9a-f]{40}\b", str(project.locked.get(item.name, {}).get("source")))
        line = as_line(item)  # A branch stays where the project's lock has it.
        yield re.sub(r"(git\+\w+://[^/]*/[^@#\s]*)(@[^#\s]+)?", rf"\1@{commit[0]}", line) if commit else line
    yield from project.declared.lines
    for name in ("torch", *(item.name for item in requirements)):
        for source in project.uv.sources.get(name, ()):
            if source.index and source.condition in conditions:
                yield f"--extra-index-url {source.index.url}"
        if index := project.declared.indexes.get(name):
            if not project.version(name):
                raise QaError(f"{name} has no exact version, so a namesake could win. Run `poetry lock`")
            yield f"--extra-index-url {index}"
