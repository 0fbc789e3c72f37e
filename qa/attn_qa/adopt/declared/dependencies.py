"""All that a project declares that it depends on, in whichever of the usual files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.adopt.declared import poetry
from attn_qa.adopt.declared.requirements import named_requirement
from attn_qa.adopt.notes import Notes
from attn_qa.adopt.setup_script import read_setup_script
from attn_qa.adopt.tree import Tree, read_ini, reading
from attn_qa.envs.lock.inputs import read_inputs
from attn_qa.envs.pyproject import read_pyproject

Requirements = list[Requirement]
_FILES = ["requirements.txt", "test-requirements.txt", "dev-requirements.txt"]
_FILES += [f"requirements/{kind}.txt" for kind in ("base", "common", "requirements")]
_FILES += [f"requirements{mark}{kind}.txt" for kind in ("test", "tests", "dev") for mark in "-_/"]
_FILES += ["test/requirements.txt", "tests/requirements.txt"]
_PIP_OPTIONS = {"--default-index": "--index-url", "--index": "--extra-index-url"}


@dataclass
class Declared:
    name: str
    requires_python: str
    base: Requirements
    extras: dict[str, Requirements]
    groups: dict[str, Requirements]
    constraints: Requirements = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # Indexes, local paths and URLs with no name, for a `.in`.
    indexes: dict[str, str] = field(default_factory=dict)  # The one that Poetry takes a package from.


def read_declared(tree: Tree, notes: Notes) -> Declared:
    project, document = read_pyproject(tree.root), tree.toml("pyproject.toml")
    config = read_ini(tree, "setup.cfg")
    setup = {**config.get("metadata", {}), **config.get("options", {}), **read_setup_script(tree)}
    with reading("dependency-groups in pyproject.toml"):
        table = {
            str(canonicalize_name(name)): own for name, own in document.get("dependency-groups", {}).items()
        }
        groups = {name: _parse(_group(table, name)) for name in table}
    with reading("the tables of uv, Poetry or setuptools"):
        tools = document.get("tool", {})
        extras = {
            **config.get("options.extras_require", {}),
            **(setup.get("extras_require") or {}),
            **project.extras,
        }
        declared = Declared(
            name=canonicalize_name(
                project.name or tools.get("poetry", {}).get("name") or setup.get("name") or ""
            ),
            requires_python=project.requires_python or setup.get("python_requires") or "",
            base=_parse(project.dependencies) + _parse(setup.get("install_requires")),
            extras={canonicalize_name(name): _parse(items) for name, items in extras.items()},
            groups=groups,
        )
        if legacy := _parse(tools.get("uv", {}).get("dev-dependencies")):
            groups.setdefault("dev", []).extend(legacy)
        _add_poetry(declared, tools.get("poetry", {}))
        dynamic = tools.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file", [])
        for name in filter(tree.has, [*([dynamic] if isinstance(dynamic, str) else dynamic), *_FILES]):
            _add_file(declared, tree, name)
    if setup.get("install_requires", ()) is None:
        notes.unknown.append(
            "The requirements that setup.py computes. Add any that is missing with --package."
        )
    return declared


def _parse(items: Iterable[object] | None) -> Requirements:
    texts = items.splitlines() if isinstance(items, str) else map(str, items or ())
    return list(filter(None, (named_requirement(text.strip()) for text in texts)))


def _group(table: Mapping[str, Any], name: str, within: tuple[str, ...] = ()) -> Iterator[str]:
    if name in within:
        raise ValueError(f"{name} includes itself")
    for entry in table[name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from _group(table, canonicalize_name(entry["include-group"]), (*within, name))


def _add_poetry(declared: Declared, tool: Mapping[str, Any]) -> None:
    indexes = {source["name"]: source.get("url") for source in tool.get("source", ())}
    tables = {name: group.get("dependencies", {}) for name, group in tool.get("group", {}).items()}
    tables = {"": tool.get("dependencies", {}), "dev": tool.get("dev-dependencies", {})} | tables
    declared.requires_python = declared.requires_python or str(poetry.specifier(tables[""].get("python", "")))
    for group, table in tables.items():
        for requirement, entry in poetry.requirements(table):
            if url := indexes.get(entry.get("source")):
                declared.indexes[requirement.name] = url
            if group:
                declared.groups.setdefault(canonicalize_name(group), []).append(requirement)
            elif not entry.get("optional"):
                declared.base.append(requirement)
            for extra, members in tool.get("extras", {}).items():
                if requirement.name in {canonicalize_name(member) for member in members}:
                    declared.extras.setdefault(canonicalize_name(extra), []).append(requirement)


def _add_file(declared: Declared, tree: Tree, name: str) -> None:
    inputs = read_inputs(tree.root / name, for_pip=True)
    declared.base += inputs.requirements
    declared.constraints += inputs.constraints
    for line in inputs.unnamed:
        if itself := re.fullmatch(r"(?:-e )?\./?(\[.*\])?", line):
            declared.base += _parse(f"{declared.name}{itself[1]}" if itself[1] else "")
        elif requirement := named_requirement(line):
            declared.base.append(requirement)
        else:
            declared.lines.append(line)
    for flag, _, value in (option.partition("=") for option in inputs.index_options):
        place = os.path.relpath(value, tree.root / "envs") if value.startswith("/") else value
        declared.lines.append(f"{_PIP_OPTIONS.get(flag, flag)} {place}".strip())
