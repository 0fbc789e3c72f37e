"""A project's own uv.lock, which is only read."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text
from attn_qa.envs.installer import Installer
from attn_qa.envs.lock.lockfile import Lock, Pin, parse_lock
from attn_qa.envs.pyproject import read_pyproject, read_toml
from attn_qa.envs.uv_settings import Index, Source, UvSettings, relative_place
from attn_qa.matrix import Environment, choices

# uv's default, for which a mirror may stand in.
DEFAULT_REGISTRY = re.compile(r"https://pypi\.\w+/simple/?")
LOCAL_KINDS = ("editable", "directory", "virtual", "path")


class UvLock:
    def __init__(self, environment: Environment, root: Path, settings: UvSettings) -> None:
        self._environment, self._root, self._settings = environment, root, settings
        self.path = root / str(environment.uv_lock)
        if self.path.name != "uv.lock":
            raise BrokenEnvironment(
                f"Environment {environment.name}: uv_lock is {self.path}; expected a file named uv.lock."
            )
        document = read_toml(self.path)
        self._requires_python = str(document.get("requires-python", ""))
        self._packages: list[tuple[str, str | None, Mapping[str, str]]] = [
            (package.get("name", ""), package.get("version"), package.get("source", {}))
            for package in document.get("package", ())
        ]
        self._local = {
            name: Path(os.path.normpath(self.path.parent / source[kind]))
            for name, _, source in self._packages
            for kind in LOCAL_KINDS
            if kind in source
        }

    def export(self, installer: Installer) -> Lock:
        folder = self.path.parent
        with installer.scratch() as scratch:
            replace(installer, root=folder).uv(
                *("export", "--quiet", "--frozen", "--offline", "--format=requirements-txt"),
                *(*self._selection(), f"--output-file={scratch / 'export.txt'}"),
                title=f"Reading {self.path}",
            )
            text = read_text(scratch / "export.txt")
        names = {path: name for name, path in self._local.items()}
        pins = tuple(map(self._placed, parse_lock(text, str(self.path), folder, names).pins))
        return Lock(pins, uv_settings=replace(self._settings, sources={}), python=self._requires_python)

    def declared(self) -> list[Requirement]:
        """What the projects that it is read for ask for, with the chosen extras."""
        environment, found = self._environment, list[Requirement]()
        for folder in [self._local[name] for name in environment.members] or [self.path.parent]:
            project = read_pyproject(folder)
            extras = [project.extras.get(canonicalize_name(extra), ()) for extra in environment.extras]
            found += (item for group in (project.dependencies, *extras) for item in group)
        own = {name for name, path in self._local.items() if path in (self.path.parent, self._project)}
        own.add(canonicalize_name(read_pyproject(self.path.parent).name or ""))
        return [item for item in found if canonicalize_name(item.name) not in own]

    def moved_sources(self, markers: Mapping[str, str]) -> Iterator[str]:
        """Where pyproject.toml now takes a package from another place than the lock does."""
        for requirement in self.declared():
            name = canonicalize_name(requirement.name)
            locked = [source for other, _, source in self._packages if other == name]
            if not locked or (requirement.marker and not requirement.marker.evaluate(dict(markers))):
                continue
            own = (Source(requirement.url),) if requirement.url and "://" in requirement.url else ()
            for source in self._settings.sources.get(name, own):
                applies = source.condition in (None, *self._environment.extras) and not source.problem
                if applies and source.holds_under(markers) and not any(self._is(source, s) for s in locked):
                    yield f"{name} is to come from {source}, and is locked from elsewhere"

    @property
    def _project(self) -> Path | None:
        environment = self._environment
        return None if environment.project == "none" else self._root / environment.project_path

    def _selection(self) -> Iterator[str]:
        environment = self._environment
        for name in environment.members:
            if name not in self._local:
                raise BrokenEnvironment(f"{self.path} has no member {name}; {choices(name, self._local)}.")
            yield f"--package={name}"
        if not environment.members:
            yield "--no-emit-project"
        yield from (f"--extra={extra}" for extra in environment.extras)
        if environment.dependency_groups is not None:
            yield "--no-default-groups"
            yield from (f"--group={group}" for group in environment.dependency_groups)
        yield from (f"--prune={package}" for package in sorted(environment.exclude))
        # These go in by other means, and still need their dependencies.
        yield from (f"--no-emit-package={external.name}" for external in environment.external)
        yield from (
            f"--no-emit-package={name}" for name, path in self._local.items() if path == self._project
        )

    def _placed(self, pin: Pin) -> Pin:
        """The export forgets each package's index, and starts its paths at the lock's folder."""
        if not pin.version:
            if not pin.place.startswith("."):
                return pin
            place = relative_place(self.path.parent / pin.place, self._root)
            return replace(pin, requirement=f"-e {place}" if pin.editable else place)
        registries = [
            source["registry"]
            for name, version, source in self._packages
            if (name, version) == (pin.name, pin.version) and "registry" in source
        ]
        own = [self._index(each) for each in registries if not DEFAULT_REGISTRY.fullmatch(each)]
        if len(registries) > 1:  # One version from several indexes, for different extras or platforms.
            wanted = (None, *self._environment.extras, *(self._environment.dependency_groups or ()))
            named = [
                each.index for each in self._settings.sources.get(pin.name, ()) if each.condition in wanted
            ]
            own = [index for index in own if index in named] or (own if len(own) == len(registries) else [])
        return replace(pin, indexes=tuple(own))

    def _index(self, registry: str) -> Index:
        """The project's own entry, whose name finds its credentials."""
        local = "://" not in registry
        url = os.path.normpath(self.path.parent / registry) if local else registry
        known = (index for index in self._settings.indexes if index.is_at(url))
        return next(known, Index(url=url, format="flat" if local else "simple"))

    def _is(self, source: Source, locked: Mapping[str, str]) -> bool:
        if source.index:
            return "registry" in locked and self._index(locked["registry"]).is_at(source.index.url)
        place = unquote(str(source.place).partition("#")[0])
        if found := re.fullmatch(r"git\+(\w+://[^/]*/[^@]*)@?(.*)", place):
            repository, _, details = unquote(locked.get("git", "")).replace("#", "?").partition("?")
            same = Index(url=found[1].removesuffix(".git")).is_at(repository.removesuffix(".git"))
            return same and found[2] in details
        if "://" in place and not place.startswith("file:"):
            return Index(url=place).is_at(unquote(locked.get("url", "")))
        path = (self._root / place.removeprefix("file://")).resolve()
        return any(
            (self.path.parent / locked[kind]).resolve() == path for kind in LOCAL_KINDS if kind in locked
        )


def with_additions(lock: Lock, additions: Lock) -> Lock:
    """Where both pin a package, uv.lock has its way. The audit then checks that the added ones can use it."""
    needed_by = {pin.name: pin.via for pin in additions.pins}
    own = [replace(pin, via=tuple(sorted({*pin.via, *needed_by.get(pin.name, ())}))) for pin in lock.pins]
    return replace(
        lock,
        pins=(*additions.pins, *own),  # The later of two pins that both apply is the one selected.
        inputs=additions.inputs,
        external_hashes=additions.external_hashes,
        added=frozenset(needed_by.keys() - {pin.name for pin in own}),
    )
