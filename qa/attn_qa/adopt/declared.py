"""All that a project declares that it depends on, in whichever of the usual files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.adopt import poetry
from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.requirement_files import Listed, named_requirement
from attn_qa.adopt.setup_script import SetupScript
from attn_qa.adopt.tree import Tree, read_ini, reading
from attn_qa.envs.pyproject import read_pyproject, read_toml
from attn_qa.envs.uv_settings import UvSettings, read_uv_settings

Requirements = list[Requirement]
_REQUIREMENT_FILES = (
    *(
        "requirements.txt",
        "requirements/base.txt",
        "requirements/common.txt",
        "requirements/requirements.txt",
    ),
    *(f"requirements{mark}{kind}.txt" for kind in ("test", "tests", "dev") for mark in "-_/"),
    *("test-requirements.txt", "dev-requirements.txt", "test/requirements.txt", "tests/requirements.txt"),
)


@dataclass
class Declared:
    name: str
    requires_python: str
    document: Mapping[str, Any]  # pyproject.toml.
    uv: Mapping[str, Any]  # Its [tool.uv].
    uv_settings: UvSettings
    base: Requirements = field(default_factory=list)
    extras: dict[str, Requirements] = field(default_factory=dict)
    groups: dict[str, Requirements] = field(default_factory=dict)
    listed: Listed = field(default_factory=Listed)
    indexed: dict[str, str] = field(default_factory=dict)  # The index that Poetry takes a package from.

    def index_of(self, name: str) -> str | None:
        """The index that the package comes from, if the project names one for it."""
        indexes = [each.index.url for each in self.uv_settings.sources.get(name, ()) if each.index]
        return self.indexed.get(name) or min(indexes, key=lambda url: "cpu" in url, default=None)

    def with_included(self, extras: Iterable[str]) -> list[str]:
        """`project[other]` inside one of the project's extras stands for that other extra."""
        found = list(dict.fromkeys(extras))
        for extra in found:
            found += [each for each in self.own_extras(self.extras.get(extra, ())) if each not in found]
        return found

    def own_extras(self, requirements: Iterable[Requirement]) -> list[str]:
        return sorted(
            {
                canonicalize_name(each)
                for item in requirements
                if item.name == self.name
                for each in item.extras
            }
        )


def read_declared(tree: Tree, script: SetupScript, ci_files: Sequence[str], notes: Notes) -> Declared:
    project = read_pyproject(tree.root)
    document = read_toml(tree.root / "pyproject.toml") if tree.has("pyproject.toml") else {}
    config = read_ini(tree, "setup.cfg")
    with reading("dependency-groups in pyproject.toml"):
        table = {
            str(canonicalize_name(name)): group
            for name, group in document.get("dependency-groups", {}).items()
        }
        groups = {name: _parse(_group(table, name)) for name in table}
    with reading("the tables of uv, Poetry or setuptools"):
        tools = document.get("tool", {})
        uv = tools.get("uv", {})
        names = (
            project.name,
            tools.get("poetry", {}).get("name"),
            script.arguments.get("name"),
            config.get("metadata", {}).get("name"),
        )
        declared = Declared(
            canonicalize_name(next(filter(None, names), "")),
            project.requires_python or script.arguments.get("python_requires") or "",
            document,
            uv,
            read_uv_settings(tree.root, tree.root, tree.root),
            _parse(map(str, project.dependencies)),
            {name: _parse(map(str, items)) for name, items in project.extras.items()},
            groups,
        )
        if legacy := _parse(uv.get("dev-dependencies", ())):
            groups.setdefault("dev", []).extend(legacy)
        _add_setuptools(declared, script, config)
        _add_poetry(declared, tools.get("poetry", {}))
        dynamic = tools.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file", [])
        for name in filter(
            tree.has,
            [
                *([dynamic] if isinstance(dynamic, str) else dynamic),
                *script.files,
                *_REQUIREMENT_FILES,
                *ci_files,
            ],
        ):
            declared.listed.read(tree, name)
    declared.base += declared.listed.requirements
    if script.candidates and not declared.base:
        declared.base += _parse(script.candidates)
        notes.decided.append(
            "setup.py computes its requirements, so they come from the lists in it and in its helpers: "
            f"{listed(item.name for item in declared.base)}. Look over envs/*.in."
        )
    return declared


def _parse(texts: Iterable[str]) -> Requirements:
    return list(filter(None, (named_requirement(text.strip()) for text in texts)))


def _group(table: Mapping[str, Any], name: str, within: tuple[str, ...] = ()) -> Iterator[str]:
    if name in within:
        raise ValueError(f"{name} includes itself")
    for entry in table[name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from _group(table, canonicalize_name(entry["include-group"]), (*within, name))


def _add_setuptools(declared: Declared, script: SetupScript, config: Mapping[str, Mapping[str, str]]) -> None:
    def lines(value: Any) -> Requirements:
        return _parse(value.splitlines() if isinstance(value, str) else value or ())

    options = {**config.get("options", {}), **script.arguments}
    declared.base += lines(options.get("install_requires"))
    extras = {"test": options["tests_require"]} if options.get("tests_require") else {}
    for name, value in {
        **extras,
        **config.get("options.extras_require", {}),
        **(options.get("extras_require") or {}),
    }.items():
        declared.extras.setdefault(canonicalize_name(name), lines(value))


def _add_poetry(declared: Declared, tool: Mapping[str, Any]) -> None:
    indexes = {source["name"]: source.get("url") for source in tool.get("source", ())}
    tables = {name: group.get("dependencies", {}) for name, group in tool.get("group", {}).items()}
    tables = {"": tool.get("dependencies", {}), "dev": tool.get("dev-dependencies", {})} | tables
    declared.requires_python = declared.requires_python or str(poetry.specifier(tables[""].get("python", "")))
    for group, table in tables.items():
        for requirement, entry in poetry.requirements(table):
            if url := indexes.get(entry.get("source")):
                declared.indexed[requirement.name] = url
            if group:
                declared.groups.setdefault(canonicalize_name(group), []).append(requirement)
            elif not entry.get("optional"):
                declared.base.append(requirement)
            for extra, members in tool.get("extras", {}).items():
                if requirement.name in {canonicalize_name(member) for member in members}:
                    declared.extras.setdefault(canonicalize_name(extra), []).append(requirement)
