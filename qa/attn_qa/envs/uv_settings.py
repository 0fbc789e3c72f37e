"""What a repository tells uv, in pyproject.toml and uv.toml. The machine's own settings are never read."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import text_hash
from attn_qa.envs.pyproject import read_pyproject, read_toml
from attn_qa.model.fields import PackageRequirement

# These go to uv as they stand. The others, such as `python` or `no-annotate`, would undo our own options.
RESOLVING = (
    *("exclude-newer", "exclude-newer-package", "prerelease", "resolution", "fork-strategy"),
    "dependency-metadata",
)
FETCHING_AND_BUILDING = (
    *("no-index", "index-strategy", "allow-insecure-host", "keyring-provider"),
    *("build-constraint-dependencies", "config-settings", "config-settings-package"),
)
LEAVES_OUT = re.compile(r"FLASH_?ATTENTION_(?:DISABLE|SKIP)_(\w+)")
# With the second, FA2 would fetch a ready-made wheel that nobody locked.
_NOT_FROM_A_PROJECT = re.compile(f"{LEAVES_OUT.pattern}|FLASH_ATTENTION_FORCE_BUILD")


class _Table(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), frozen=True, extra="allow", defer_build=True
    )


class Index(_Table):
    url: str
    name: str | None = None
    explicit: bool = False
    default: bool = False
    format: Literal["simple", "flat"] = "simple"

    def is_at(self, url: str) -> bool:
        """A uv.lock leaves the credentials out."""
        return len({each.rpartition("@")[2].split("://")[-1].rstrip("/") for each in (self.url, url)}) == 1


class _Source(_Table):
    index: str | None = None
    path: str | None = None
    workspace: bool = False
    editable: bool | None = None
    url: str | None = None
    git: str | None = None
    rev: str | None = None
    tag: str | None = None
    branch: str | None = None
    subdirectory: str | None = None
    marker: Annotated[str, AfterValidator(lambda text: str(Marker(text)))] | None = None
    extra: str | None = None
    group: str | None = None


class _BuildDependency(_Table):
    requirement: PackageRequirement
    match_runtime: bool = False


class _Workspace(_Table):
    members: list[str] = []


class _Uv(_Table):
    index: list[Index] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    sources: dict[
        str, Annotated[list[_Source], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)]
    ] = {}
    workspace: _Workspace | None = None
    constraint_dependencies: list[PackageRequirement] = []
    override_dependencies: list[PackageRequirement] = []
    exclude_dependencies: list[str] = []
    no_build_isolation_package: list[str] = []
    extra_build_dependencies: dict[str, list[PackageRequirement | _BuildDependency]] = {}
    extra_build_variables: dict[str, dict[str, str]] = {}


@dataclass(frozen=True)
class Source:
    """Where [tool.uv.sources] takes a package from: a place, or an index."""

    place: str | None = None
    """A URL, git+URL@REF, or a path from the matrix's folder."""
    index: Index | None = None
    editable: bool = False
    marker: str | None = None
    condition: str | None = None
    """The extra or the dependency group that it is limited to."""
    problem: str | None = None
    """Why it cannot be followed. That is an error only once the package is needed."""

    def __str__(self) -> str:
        where = f"the index {self.index.name}" if self.index else self.place or "an unknown place"
        return f"{'-e ' if self.editable else ''}{where}" + (f" ; {self.marker}" if self.marker else "")

    def holds_under(self, markers: Mapping[str, str]) -> bool:
        return not self.marker or Marker(self.marker).evaluate(dict(markers))


@dataclass(frozen=True)
class UvSettings:
    indexes: tuple[Index, ...] = ()
    sources: Mapping[str, tuple[Source, ...]] = field(default_factory=dict)
    constraints: tuple[Requirement, ...] = ()
    overrides: tuple[Requirement, ...] = ()
    excludes: frozenset[str] = frozenset()
    built_in_venv: Mapping[str, tuple[Requirement, ...]] = field(default_factory=dict)
    """The packages that build against what the venv holds, each with its further build tools."""
    resolving: Mapping[str, Any] = field(default_factory=dict)
    building: Mapping[str, Any] = field(default_factory=dict)
    digest: str = ""
    """Of all but `sources` that can shape a lock, the same in any checkout. Empty if there is none."""

    @property
    def waived(self) -> set[str]:
        """The packages whose requirers do not get their way."""
        return {*self.excludes, *(canonicalize_name(override.name) for override in self.overrides)}

    def build_variables(self, name: str) -> dict[str, str]:
        return dict(self.building.get("extra-build-variables", {}).get(name, {}))


def read_uv_settings(project: Path, root: Path, repository: Path) -> UvSettings:
    """Of `project` and the folders above it, as in a workspace. The nearest wins. Paths start at `root`."""
    folders = [folder for folder in (project, *project.parents) if folder.is_relative_to(repository)]
    tables = [(folder, _read_table(folder)) for folder in folders]
    indexes = tuple(index for folder, table in tables for index in _indexes(folder, table))
    others = {key: value for _, table in reversed(tables) for key, value in (table.model_extra or {}).items()}
    sources = {
        canonicalize_name(name): tuple(_source(name, each, folder, root, indexes, tables) for each in entries)
        for folder, table in reversed(tables)
        for name, entries in table.sources.items()
    }
    constraints = [text for _, table in tables for text in table.constraint_dependencies]
    overrides = [text for _, table in tables for text in table.override_dependencies]
    excludes = sorted(canonicalize_name(name) for _, table in tables for name in table.exclude_dependencies)
    resolving = {key: others[key] for key in RESOLVING if key in others}
    building = {key: others[key] for key in FETCHING_AND_BUILDING if key in others}
    if variables := _build_variables([table for _, table in tables]):
        building["extra-build-variables"] = variables
    built_in_venv, isolated = _build_tools([table for _, table in tables])
    places = [
        f"{os.path.relpath(index.url, root) if index.url[0] == '/' else index.url} {index.explicit}"
        for index in indexes
    ]
    shaping = [places, constraints, overrides, excludes, resolving, building.get("index-strategy")]
    return UvSettings(
        indexes=indexes,
        sources={str(name): entries for name, entries in sources.items()},
        constraints=tuple(map(Requirement, constraints)),
        overrides=tuple(map(Requirement, overrides)),
        excludes=frozenset(excludes),
        built_in_venv=built_in_venv,
        resolving=resolving,
        building=building | ({"extra-build-dependencies": isolated} if isolated else {}),
        digest=text_hash(json.dumps(shaping, sort_keys=True, default=str))[:16] if any(shaping) else "",
    )


def relative_place(path: Path, root: Path) -> str:
    """As a lock writes a local path."""
    text = os.path.relpath(path, root)
    return text if text == "." or text.split("/")[0] == ".." else f"./{text}"


def _read_table(folder: Path) -> _Uv:
    table: dict[str, Any] = {}
    try:
        if (path := folder / "pyproject.toml").exists():
            table |= read_toml(path).get("tool", {}).get("uv", {})
        if (folder / "uv.toml").exists():
            table |= read_toml(path := folder / "uv.toml")
        return _Uv.model_validate(table | table.get("pip", {}))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BrokenEnvironment(f"{path}: uv's setting {where}: {first['msg']}.") from None
    except (AttributeError, TypeError, ValueError):
        raise BrokenEnvironment(f"{path}: expected uv's settings in a table, such as [tool.uv].") from None


def _indexes(folder: Path, table: _Uv) -> Iterator[Index]:
    for index in (
        *(Index(url=url, format="flat") for url in table.find_links),
        *table.index,
        *(Index(url=url) for url in table.extra_index_url),
        *([Index(url=table.index_url, default=True)] if table.index_url else []),
    ):
        local = "://" not in index.url
        yield index.model_copy(update={"url": os.path.normpath(folder / index.url)}) if local else index


def _source(
    name: str,
    entry: _Source,
    folder: Path,
    root: Path,
    indexes: tuple[Index, ...],
    tables: list[tuple[Path, _Uv]],
) -> Source:
    place, index, editable = None, None, bool(entry.editable)
    fragment = f"#subdirectory={entry.subdirectory}" if entry.subdirectory else ""
    if entry.git:
        reference = entry.rev or entry.tag or entry.branch
        place = f"git+{entry.git.removeprefix('git+')}{f'@{reference}' if reference else ''}{fragment}"
    elif entry.url:
        place = entry.url + fragment
    elif entry.path:
        place = relative_place(folder / entry.path, root)
    elif entry.index:
        index = next((each for each in indexes if each.name == entry.index), None)
    elif entry.workspace and (member := _member(name, tables)):
        place, editable = relative_place(member, root), entry.editable is not False
    lacks = f"no index is named {entry.index}" if entry.index else "no member of the workspace has that name"
    problem = (
        None if place or index else f"{folder / 'pyproject.toml'} gives a source for {name}, but {lacks}"
    )
    return Source(place, index, editable, entry.marker, entry.extra or entry.group, problem)


def _member(name: str, tables: list[tuple[Path, _Uv]]) -> Path | None:
    for folder, table in tables:
        patterns = [os.path.normpath(each) for each in table.workspace.members] if table.workspace else []
        members = [path for each in patterns if each != "." for path in folder.glob(each)]
        for member in (folder, *members):
            if canonicalize_name(read_pyproject(member).name or "") == canonicalize_name(name):
                return member
    return None


def _build_variables(tables: list[_Uv]) -> dict[str, dict[str, str]]:
    """Not those by which a project has FlashAttention's build skip its kernels, to speed `uv sync` up."""
    declared = {
        canonicalize_name(name): own
        for table in tables[::-1]
        for name, own in table.extra_build_variables.items()
    }
    return {
        name: {key: value for key, value in own.items() if not _NOT_FROM_A_PROJECT.search(f"{key}={value}")}
        for name, own in declared.items()
    }


def _build_tools(tables: list[_Uv]) -> tuple[dict[str, tuple[Requirement, ...]], dict[str, list[str]]]:
    """Those of the packages that build in the venv, and those of the packages that uv isolates."""
    in_venv = {canonicalize_name(name) for table in tables for name in table.no_build_isolation_package}
    tools: dict[str, list[str]] = {name: [] for name in in_venv}
    for table in reversed(tables):
        for name, entries in table.extra_build_dependencies.items():
            tools[canonicalize_name(name)] = [e if isinstance(e, str) else e.requirement for e in entries]
            if any(not isinstance(entry, str) and entry.match_runtime for entry in entries):
                in_venv.add(canonicalize_name(name))
    return (
        {name: tuple(map(Requirement, texts)) for name, texts in tools.items() if name in in_venv},
        {name: texts for name, texts in tools.items() if name not in in_venv},
    )
