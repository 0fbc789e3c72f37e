"""The packages that a repository declares, and the versions of them that it already uses."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text
from attn_qa.envs.inputs import read_inputs
from attn_qa.envs.lockfile import parse_lock
from attn_qa.envs.pyproject import Pyproject, read_pyproject, read_toml
from attn_qa.errors import QaError
from attn_qa.process import say

OWN_PYTHON = f"3.{sys.version_info.minor}"
_TEST_GROUPS = ("test", "tests", "testing")
_REQUIREMENT_FILES = (
    *("requirements.txt", "requirements/base.txt"),
    *(f"requirements{mark}{kind}.txt" for kind in ("test", "dev") for mark in "-_/"),
)
_LIST_VERSIONS = """
import importlib.metadata as m, json
print(json.dumps({d.metadata["Name"]: d.version for d in m.distributions() if d.metadata["Name"]}))
"""


@dataclass(frozen=True)
class Stack:
    project: Pyproject
    python: str  # The one that runs this command, or else one that the project allows.
    needed: tuple[Requirement, ...]  # To run the tests.
    optional: tuple[Requirement, ...]  # In other extras.
    locked: Mapping[str, str]
    installed: Mapping[str, str]
    index_options: tuple[str, ...]

    def declared(self, name: str) -> list[Requirement]:
        """The requirements on `name` that hold here. An extra's count only where nothing else names it."""
        for group in (self.needed, self.optional):
            if found := [r for r in group if r.name == name and (not r.marker or r.marker.evaluate())]:
                return found
        return []

    def allowed(self, name: str) -> SpecifierSet:
        return SpecifierSet(",".join(str(requirement.specifier) for requirement in self.declared(name)))

    def version(self, name: str) -> Version | None:
        """The version in use: as locked, as installed, or as pinned."""
        allowed = self.allowed(name)
        pinned = [each.version for each in allowed if each.operator == "==" and "*" not in each.version]
        candidates = filter(None, [self.locked.get(name), self.installed.get(name), *pinned])
        return next((Version(text) for text in candidates if allowed.contains(text, prereleases=True)), None)


def read_stack(root: Path, python: str | None) -> Stack:
    project = read_pyproject(root)
    groups = _dependency_groups(root) | project.extras
    for_tests = [name for name in _TEST_GROUPS if name in groups] or ["dev"]
    needed = [*project.dependencies, *(item for name in for_tests for item in groups.get(name, ()))]
    index_options: list[str] = []
    for name in _REQUIREMENT_FILES:
        if (root / name).is_file():
            requirements, options = _requirements_file(root / name)
            needed += requirements
            index_options += options
    optional = [item for name, group in groups.items() if name not in for_tests for item in group]
    own = canonicalize_name(project.name or "")
    for requirement in (*needed, *optional):
        requirement.name = canonicalize_name(requirement.name)
    # `project[extra]` inside the project's own test extra stands for that extra's packages.
    extras = [canonicalize_name(extra) for item in needed if item.name == own for extra in item.extras]
    needed += [item for extra in sorted(extras) for item in groups.get(extra, ())]
    return Stack(
        project,
        _python(project, root),
        tuple(item for item in needed if item.name != own),
        tuple(optional),
        _locked(root),
        _installed(root, python),
        tuple(dict.fromkeys(index_options)),
    )


def _python(project: Pyproject, root: Path) -> str:
    with _reading(f"requires-python in {root / 'pyproject.toml'}"):
        allowed = SpecifierSet(project.requires_python)
    if allowed.contains(platform.python_version()):
        return OWN_PYTHON
    # Any patch release will do: `==3.12.3` allows neither 3.12.0 nor the newest.
    versions = [f"3.{minor}" for minor in (12, 13, 11, 14, 10)]
    fitting = (each for each in versions if any(allowed.contains(f"{each}.{patch}") for patch in range(50)))
    return next(fitting, OWN_PYTHON)


def _dependency_groups(root: Path) -> dict[str, tuple[Requirement, ...]]:
    path = root / "pyproject.toml"
    groups = read_toml(path).get("dependency-groups", {}) if path.exists() else {}

    def expand(name: str, within: tuple[str, ...]) -> Iterator[Requirement]:
        if name in within:
            raise ValueError(f"{name} includes itself")
        for entry in by_name[name]:
            if isinstance(entry, str):
                yield Requirement(entry)
            else:
                yield from expand(canonicalize_name(entry["include-group"]), (*within, name))

    with _reading(f"dependency-groups in {path}"):
        by_name: dict[str, list[Any]] = {canonicalize_name(name): group for name, group in groups.items()}
        return {name: tuple(expand(name, ())) for name in by_name}


def _requirements_file(path: Path) -> tuple[Sequence[Requirement], Sequence[str]]:
    try:
        if "--hash=" in (text := read_text(path)):
            pins = parse_lock(text, str(path), path.parent).pins
            return [
                Requirement(f"{p.requirement} ; {p.marker}" if p.marker else p.requirement) for p in pins
            ], []
        inputs = read_inputs(path)
    except (BrokenEnvironment, InvalidRequirement) as error:
        say(f"Left out {path.name}; add what the tests need from it to envs/*.in. {error}")
        return [], []
    if inputs.unnamed:
        say(f"Left out of {path.name}, having no package name: {', '.join(inputs.unnamed)}")
    indexes = [option.replace("--default-index=", "--index-url ") for option in inputs.index_options]
    return inputs.requirements, [option.replace("--index=", "--extra-index-url ") for option in indexes]


def _locked(root: Path) -> dict[str, str]:
    for name in ("uv.lock", "poetry.lock", "pdm.lock"):
        if (root / name).is_file():
            packages = read_toml(root / name).get("package", ())
            with _reading(f"the packages in {root / name}"):
                versioned = [each for each in packages if "version" in each]
                return {canonicalize_name(each["name"]): str(Version(each["version"])) for each in versioned}
    return {}


def _installed(root: Path, python: str | None) -> dict[str, str]:
    """The packages of `python`, or of the first of the usual Pythons that has torch."""
    if python:
        return _versions_in(python)
    return next((found for found in map(_versions_in, _usual_pythons(root)) if "torch" in found), {})


def _usual_pythons(root: Path) -> Iterator[str]:
    active = [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    paths = [str(venv / "bin" / "python") for venv in (root / ".venv", root / "venv", *active)]
    yield from filter(None, map(shutil.which, [*paths, "python3"]))


def _versions_in(python: str) -> dict[str, str]:
    done = subprocess.run([python, "-I", "-c", _LIST_VERSIONS], capture_output=True, text=True, check=False)
    if done.returncode:
        raise QaError(f"{python} cannot list its packages; name another with --python\n{done.stderr.strip()}")
    with _reading(f"{python}'s list of its packages"):
        versions = json.loads(done.stdout.strip().rpartition("\n")[2])
        return {canonicalize_name(name): version for name, version in versions.items()}


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Other tools wrote these, in shapes that nothing has checked."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QaError(f"cannot read {what}: {type(error).__name__}: {error}") from None
