"""What a project's own files say about it."""

import re
import tomllib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from tomlkit.exceptions import TOMLKitError

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text

# Backends ask for these only once they run, too late for a wheelhouse.
ASKED_FOR_LATER = {"hatchling": "editables", "pdm-backend": "editables", "setuptools": "wheel"}
IMPORTS_TORCH = re.compile(rb"\b(from|import)\s+([\w., ]+,\s*)?torch\b")


@dataclass(frozen=True)
class Pyproject:
    name: str | None
    requires_python: str
    dependencies: tuple[Requirement, ...]
    extras: dict[str, tuple[Requirement, ...]]
    build_requires: tuple[Requirement, ...]
    builds_with_torch: bool
    installable: bool


class _Table(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), defer_build=True)


class _Project(_Table):
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9._-]*$")
    requires_python: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _BuildSystem(_Table):
    requires: list[str] = ["setuptools"]


class _Tables(_Table):
    project: _Project = Field(default_factory=_Project)
    build_system: _BuildSystem = Field(default_factory=_BuildSystem)


def read_toml(path: Path) -> dict[str, Any]:
    """People write TOML 1.1, which uv takes. Tools write locks in 1.0, which tomllib reads far sooner."""
    text = read_text(path)
    try:
        return tomllib.loads(text) if path.suffix == ".lock" else _parsed(text).unwrap()
    except (tomllib.TOMLDecodeError, TOMLKitError) as error:
        raise BrokenEnvironment(f"{path} is not valid TOML: {error}.") from None


_parsed = lru_cache(maxsize=32)(tomlkit.parse)


def read_pyproject(folder: Path) -> Pyproject:
    path, script = folder / "pyproject.toml", folder / "setup.py"
    document = read_toml(path) if path.exists() else {}
    try:
        tables = _Tables.model_validate(document)
        project = tables.project
        build = list(map(Requirement, tables.build_system.requires))
        dependencies = tuple(map(Requirement, project.dependencies))
        extras: dict[str, tuple[Requirement, ...]] = {
            canonicalize_name(extra): tuple(map(Requirement, texts))
            for extra, texts in project.optional_dependencies.items()
        }
        SpecifierSet(project.requires_python)
    except ValidationError as error:
        first = error.errors()[0]
        raise BrokenEnvironment(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except InvalidSpecifier as error:
        raise BrokenEnvironment(
            f'{path}: project.requires-python: {error}; expected ">=3.11", say.'
        ) from None
    except InvalidRequirement as error:
        raise BrokenEnvironment(f"{path} holds a requirement that cannot be read: {error}") from None
    names = {canonicalize_name(requirement.name) for requirement in build}
    build += [Requirement(later) for name, later in ASKED_FOR_LATER.items() if name in names]
    script_imports_torch = script.exists() and IMPORTS_TORCH.search(files.read(script, "a setup.py"))
    return Pyproject(
        name=project.name,
        requires_python=project.requires_python,
        dependencies=dependencies,
        extras=extras,
        build_requires=tuple(build),
        builds_with_torch="torch" in names or bool(script_imports_torch),
        installable=script.exists() or "project" in document or "build-system" in document,
    )
