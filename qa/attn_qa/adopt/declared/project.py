"""What a repository declares and what the user's flags add, and the versions that follow from both."""

import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from attn_qa.adopt.building import why_not_installable
from attn_qa.adopt.declared.dependencies import Requirements, read_declared
from attn_qa.adopt.declared.pytest_settings import read_pytest_settings
from attn_qa.adopt.declared.requirements import exact, wheel_of
from attn_qa.adopt.notes import Notes
from attn_qa.adopt.proposal import COMPILED, OWN_PYTHON
from attn_qa.adopt.tree import Tree, reading
from attn_qa.envs.interpreter import probe
from attn_qa.envs.uv_settings import read_uv_settings
from attn_qa.installed import markers_for, on_path
from attn_qa.matrix import Generation

_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_PYTHONS = ("3.12", "3.13", "3.11", "3.14", "3.10")


@dataclass(frozen=True)
class Choices:
    generations: Sequence[Generation]
    tests: Sequence[str]
    python: str | None
    python_version: str | None
    uv_lock: bool
    extras: Sequence[str]
    packages: Requirements
    hub_kernels: Sequence[str]
    network: bool


class Project:
    def __init__(self, tree: Tree, choices: Choices, notes: Notes) -> None:
        self.tree, self.choices, self.notes = tree, choices, notes
        self.declared, self.settings = read_declared(tree, notes), read_pytest_settings(tree)
        self.uv, self.obstacle = read_uv_settings(tree.root, tree.root, tree.root), why_not_installable(tree)
        self.installed = on_path(probe(choices.python).path) if choices.python else {}
        self.lock = next(filter(tree.has, ("uv.lock", "poetry.lock", "pdm.lock")), "")
        with reading(f"the packages in {self.lock}"):
            # A lock may hold a package several times. The newest plain build comes last, and wins.
            packages = [each for each in tree.toml(self.lock).get("package", ()) if "version" in each]
            packages.sort(key=lambda each: ("+" not in each["version"], Version(each["version"])))
            self.locked = {str(canonicalize_name(each["name"])): each for each in packages}
        counts = Counter(canonicalize_name(each["name"]) for each in packages)
        self.locked_once = {str(name) for name, count in counts.items() if count == 1}
        replaced = {item.name for item in choices.packages} & self.locked.keys() - COMPILED
        self.uses_uv_lock = choices.uv_lock or (tree.text("uv.lock").startswith("version") and not replaced)

    def requirement(self, name: str) -> Requirement | None:
        """The one that binds on Linux: the user's, or else the project's, with the place that uv gives it."""
        declared = self.declared
        chosen = [declared.extras.get(text.rpartition("=")[2], []) for text in self.choices.extras]
        tables = [
            self.choices.packages,
            declared.base,
            *chosen,
            *declared.extras.values(),
            *declared.groups.values(),
        ]
        if not (found := [item for table in tables for item in table if item.name == name and holds(item)]):
            return None
        places = [
            each.place for each in self.uv.sources.get(name, ()) if each.place and each.holds_under(_LINUX)
        ]
        return Requirement(f"{name} @ {places[0]}") if places and found[0] not in tables[0] else found[0]

    def version(self, name: str) -> str | None:
        """As pinned, as locked, or as the Python that --python names has it."""
        own = self.requirement(name) or Requirement(name)
        pins = [
            own,
            *(each for each in (*self.declared.constraints, *self.uv.constraints) if each.name == name),
        ]
        versions = [*map(exact, pins), self.locked.get(name, {}).get("version")]
        if name in self.installed:  # An image's own build, such as 2.9.0a0+50eac81, is on no index.
            found = Version(self.installed[name].version)
            versions.append(found.base_version if found.local and found.is_prerelease else found.public)
        return next(
            (each for each in versions if each and own.specifier.contains(each, prereleases=True)), None
        )

    @property
    def wheel_urls(self) -> list[str]:
        """Of torch and FlashAttention. Each works with the one Python, and the one torch, in its name."""
        named = map(self.requirement, ("torch", *sorted(COMPILED)))
        return [item.url for item in named if item and item.url and wheel_of(item.url)]

    @property
    def python(self) -> str:
        with reading("requires-python"):
            allowed = SpecifierSet(self.declared.requires_python)
        found = [
            self.choices.python_version,
            *(wheel and wheel.python for wheel in map(wheel_of, self.wheel_urls)),
        ]
        found += [OWN_PYTHON] if allowed.contains(platform.python_version()) else []
        # Any patch release will do: `==3.12.3` allows neither 3.12.0 nor the newest.
        found += [each for each in _PYTHONS if any(f"{each}.{patch}" in allowed for patch in range(50))]
        return next(filter(None, found), OWN_PYTHON)


def holds(requirement: Requirement) -> bool:
    """On Linux, under any Python: the venvs' own is not chosen yet."""
    marker = requirement.marker
    return not marker or any(marker.evaluate(markers_for(each) | _LINUX) for each in _PYTHONS)
