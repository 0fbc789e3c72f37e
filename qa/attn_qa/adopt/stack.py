"""The versions of packages that a project already uses."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from attn_qa.adopt.declared import Declared, Requirements
from attn_qa.adopt.installs import Installs
from attn_qa.adopt.tree import Tree, reading
from attn_qa.envs.lock.lockfile import GIT_URL
from attn_qa.envs.pyproject import read_toml
from attn_qa.errors import QaError

# Used only for a package of which the project names no version.
TESTED = {
    "torch": "2.11.0",
    "flash-attn": "2.8.3.post2",
    "flash-attn-3": "3.0.0",
    "flash-attn-4": "4.0.0b43",
    "nvidia-cutlass-dsl": "4.9.0",
    "quack-kernels": "0.6.5",
}
_COMPILED = ("flash-attn", "flash-attn-3")
INSTALLED = "the Python that has it installed"
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock")
_LIST_VERSIONS = """
import importlib.metadata as m, json
print(json.dumps({d.metadata["Name"]: d.version for d in m.distributions() if d.metadata["Name"]}))
"""


@dataclass(frozen=True)
class Found:
    version: Version
    source: str


@dataclass(frozen=True)
class Stack:
    tree: Tree
    declared: Declared
    chosen: Requirements  # By --package.
    installs: Sequence[Installs]
    lock: str | None
    locked: Mapping[str, list[dict[str, Any]]]  # A lock may hold a package several times.
    members: list[str]  # Of the uv workspace.
    installed: Mapping[str, str]
    installed_first: bool

    def requirements(self, name: str) -> Requirements:
        """Those on `name` that hold on Linux, from their sources: the user's, else the most binding."""
        if chosen := [item for item in self.chosen if item.name == name]:
            return chosen
        return self._declared(name)

    def _declared(self, name: str) -> Requirements:
        declared, uv = self.declared, self.declared.uv_settings
        tables = (uv.overrides, declared.base, *declared.extras.values(), *declared.groups.values())
        own = (
            [item for item in table if canonicalize_name(item.name) == name and holds(item)]
            for table in tables
        )
        found = next(filter(None, own), [])
        places = [each.place for each in uv.sources.get(name, ()) if each.place and each.holds_under(_LINUX)]
        return [_at(item, places[0]) for item in found] if places else found

    def at_locked_commit(self, requirement: Requirement) -> Requirement:
        """A branch stays where uv's, Poetry's or PDM's lock has it."""
        for package in self.locked.get(requirement.name, ()):
            commit = re.search(r"\b[0-9a-f]{40}\b", f"{package.get('source')} {package.get('revision')}")
            if commit and (git := GIT_URL.match(requirement.url or "")):
                return _at(requirement, f"git+{git['repository']}@{commit[0]}{git.string[git.end() :]}")
        return requirement

    def in_recipes(self, name: str) -> list[tuple[Requirement, str]]:
        major = TESTED[name][0] if name.startswith("flash-attn") else ""  # One loop may serve all three.
        return [
            (item, each.recipe.source)
            for each in self.installs
            for item in each.requirements
            if item.name == name and (pinned(item) or major).startswith(major)
        ]

    def direct(self, name: str) -> Requirement | None:
        """The wheel, commit or path that the project names. A recipe's counts if nothing else is exact."""
        declared = self._declared(name)
        exact = name in self.locked or any(map(pinned, declared))
        named = [*declared, *(item for item, _ in self.in_recipes(name) if not exact)]
        if chosen := [item for item in self.chosen if item.name == name]:
            # A version alone says what a commit of FA2 or FA3 builds. Anything else it replaces.
            commits = [item for item in named if name in _COMPILED and str(item.url).startswith("git+")]
            named = [*chosen, *commits]
        return next((item for item in named if item.url), None)

    def allowed(self, name: str) -> SpecifierSet:
        constraints = [
            item
            for item in (*self.declared.listed.constraints, *self.declared.uv_settings.constraints)
            if canonicalize_name(item.name) == name and holds(item)
        ]
        return SpecifierSet(
            ",".join(str(item.specifier) for item in (*self.requirements(name), *constraints))
        )

    def version(self, name: str) -> Found | None:
        """The version in use: as pinned, as locked, as the project's recipes install it, or as installed."""
        allowed = self.allowed(name)
        locked = [Version(each["version"]) for each in self.locked.get(name, ()) if "version" in each]
        named = [
            Found(Version(text), source) for item, source in self.in_recipes(name) if (text := pinned(item))
        ]
        installed = [Found(Version(self.installed[name]), INSTALLED)] if name in self.installed else []
        candidates = [
            *(Found(Version(text), "your requirements") for text in _exact(allowed)),
            *(
                Found(each, str(self.lock))
                for each in sorted(locked, key=lambda each: (not each.local, each))[::-1]
            ),
            *(installed if self.installed_first else ()),
            *sorted(named, key=lambda each: each.version, reverse=True),
            *installed,
        ]
        return next((each for each in candidates if allowed.contains(each.version, prereleases=True)), None)


def _at(requirement: Requirement, place: str) -> Requirement:
    placed = Requirement(str(requirement))
    placed.url, placed.specifier = place, SpecifierSet()
    return placed


def holds(requirement: Requirement) -> bool:
    """On Linux, under any Python: the venvs' own is not chosen yet."""
    pythons = (
        {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.9"} for minor in range(10, 15)
    )
    return not requirement.marker or any(requirement.marker.evaluate(_LINUX | each) for each in pythons)


def pinned(requirement: Requirement) -> str | None:
    return next(iter(_exact(requirement.specifier)), None)


def _exact(specifier: SpecifierSet) -> list[str]:
    return [each.version for each in specifier if each.operator == "==" and "*" not in each.version]


def read_stack(
    tree: Tree, declared: Declared, chosen: Requirements, installs: Sequence[Installs], python: str | None
) -> Stack:
    lock = next(filter(tree.has, _LOCKS), None)
    locked: dict[str, list[dict[str, Any]]] = {}
    with reading(f"the packages in {lock}"):
        document = read_toml(tree.root / lock) if lock else {}
        members = list(document.get("manifest", {}).get("members", ()))
        for package in document.get("package", ()):
            Version(package.get("version", "0"))
            locked.setdefault(canonicalize_name(package["name"]), []).append(package)
    installed = (
        _versions_in(python)
        if python
        else next((each for each in map(_versions_in, _usual_pythons(tree.root)) if "torch" in each), {})
    )
    return Stack(
        tree, declared, chosen, installs, lock, locked, members, installed, installed_first=bool(python)
    )


def _usual_pythons(root: Path) -> Iterator[str]:
    active = [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    paths = [str(venv / "bin" / "python") for venv in (root / ".venv", root / "venv", *active)]
    yield from filter(None, map(shutil.which, [*paths, "python3"]))


def _versions_in(python: str) -> dict[str, str]:
    command = [os.path.abspath(python) if os.sep in python else python, "-I", "-c", _LIST_VERSIONS]
    # Not in the project, whose .python-version would steer a version manager to a Python that it may lack.
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=os.sep)
    if done.returncode:
        raise QaError(f"{python} cannot list its packages; name another with --python\n{done.stderr.strip()}")
    with reading(f"{python}'s list of its packages"):
        versions = json.loads(done.stdout.strip().rpartition("\n")[2])
        known = {str(canonicalize_name(name)): version for name, version in versions.items()}
        return {name: str(Version(known[name])) for name in TESTED if name in known}
