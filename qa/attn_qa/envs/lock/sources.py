"""Following a project's [tool.uv.sources] from a `.in`, where uv by itself would go to the default index."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import Lock, Pin, local_name, local_path
from attn_qa.envs.uv_settings import Index, Source, UvSettings
from attn_qa.matrix import Environment

PREFIX = "uv "
"""Of a lock's input lines that come from uv's settings."""


def settings_for(
    environment: Environment, inputs: Inputs, settings: UvSettings, root: Path, base: Collection[str]
) -> UvSettings:
    """What is left of the project's settings where the environment has its own say.

    `base` names what the project needs with no extra.
    """
    overrides = {canonicalize_name(Requirement(text).name) for text in environment.overrides}
    paths = [path for line in inputs.unnamed if (path := local_path(line, root))]
    placed = {item.name for item in (*inputs.requirements, *inputs.constraints) if item.url}
    placed |= {name for path in paths if (name := local_name(path))}
    placed |= {canonicalize_name(item.name) for item in map(Requirement, environment.overrides) if item.url}
    placed |= {*environment.exclude, *(external.name for external in environment.external)}
    urls = [option.partition("=")[2] for option in inputs.index_options]
    sources = {
        name: chosen
        for name, entries in settings.sources.items()
        if name not in placed
        and not any(local_path(entry.place or "", root) in paths for entry in entries)
        and (chosen := _without_extras(name, entries, urls, name in base))
    }

    def other_than(names: Collection[str], items: Iterable[Requirement]) -> tuple[Requirement, ...]:
        return tuple(item for item in items if canonicalize_name(item.name) not in names)

    return replace(
        settings,
        sources=sources,
        constraints=other_than(environment.varied, settings.constraints),
        # An override would take the place of the requirement that names the source.
        overrides=other_than({*overrides, *environment.varied, *placed, *sources}, settings.overrides),
        excludes=settings.excludes - {item.name for item in inputs.requirements},
    )


def input_lines(settings: UvSettings, lock: Lock) -> tuple[str, ...]:
    names = sorted({pin.name for pin in lock.pins} & settings.sources.keys())
    return (
        *([f"{PREFIX}settings {settings.digest}"] if settings.digest else []),
        *(f"{PREFIX}source {name} {source}" for name in names for source in settings.sources[name]),
    )


def substitutes(settings: UvSettings, pins: Mapping[str, Pin], markers: Mapping[str, str]) -> Iterator[str]:
    """The pins that come from an index although the project names a place for them."""
    for name, pin in pins.items():
        for source in settings.sources.get(name, ()):
            if source.place and pin.version and source.holds_under(markers):
                yield f"{name} is to come from {source.place}, and an index's {pin.version} is locked"


def place_constraints(settings: UvSettings) -> Iterator[str]:
    """As constraints they reach indirect dependencies too, and fetch nothing that is not needed."""
    for name, entries in settings.sources.items():
        for source in entries:
            if source.place:
                yield f"{name} @ {source.place}" + (f" ; {source.marker}" if source.marker else "")


def editable_lines(settings: UvSettings, requirements: Iterable[Requirement]) -> Iterator[str]:
    """uv ignores the marker of an editable line, so what has a marker goes in as a wheel."""
    for requirement in requirements:
        for source in settings.sources.get(canonicalize_name(requirement.name), ()):
            if source.editable and not source.marker and not requirement.marker:
                yield f"-e {source.place}"


def index_project(
    settings: UvSettings, needed: Iterable[tuple[str, Marker | str | None]]
) -> dict[str, object]:
    """A pyproject.toml, since uv holds a package to one index nowhere else. Empty if no package needs it."""
    dependencies, sources, names = [], {}, dict[Index, str]()
    for name, marker in needed:
        if entries := [(each.index, each.marker) for each in settings.sources.get(name, ()) if each.index]:
            dependencies.append(f"{name} ; {marker}" if marker else name)
            sources[name] = [
                {"index": names.setdefault(index, index.name or f"index-{len(names)}")}
                | ({"marker": when} if when else {})
                for index, when in entries
            ]
    indexes = [
        index.model_dump(exclude_unset=True, exclude_none=True)
        | {"name": name, "explicit": True, "default": False}
        for index, name in names.items()
    ]
    project = {"name": "attn-qa-sources", "version": "0", "dependencies": dependencies}
    uv = {"sources": sources, "index": indexes}
    return {"project": project, "tool": {"uv": uv}} if dependencies else {}


def _without_extras(
    name: str, entries: tuple[Source, ...], urls: Collection[str], in_base: bool
) -> tuple[Source, ...]:
    """A `.in` does not say which of the project's extras it stands for, unless it names one's index."""
    conditions = {entry.condition for entry in entries}
    named = {entry.condition for entry in entries if entry.index and any(map(entry.index.is_at, urls))}
    if len(named) == 1:
        conditions = named
    elif None in conditions or in_base:
        conditions = {None}
    by_condition = {
        condition: tuple(replace(entry, condition=None) for entry in entries if entry.condition == condition)
        for condition in conditions
    }
    if len(distinct := set(by_condition.values())) < 2:
        return next(iter(distinct), ())
    problem = (
        f"[tool.uv.sources] has a source of {name} for each of {', '.join(sorted(map(str, conditions)))}. "
        "Name the one that you want in the `.in`, or use `uv_lock` with `extras`"
    )
    return (Source(problem=problem),)
