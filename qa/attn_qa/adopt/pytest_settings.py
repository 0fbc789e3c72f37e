"""A project's own settings for pytest."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

from attn_qa.adopt.invocations import Selection, read_selection
from attn_qa.adopt.tree import Tree, read_ini, reading
from attn_qa.envs.pyproject import read_toml

# In the order in which pytest looks, each with the way to its section.
_PLACES = (
    ("pytest.toml", ["pytest"]),
    ("pytest.ini", ["pytest"]),
    (".pytest.ini", ["pytest"]),
    ("pyproject.toml", ["tool", "pytest", "ini_options"]),
    ("pyproject.toml", ["tool", "pytest"]),
    ("tox.ini", ["pytest"]),
    ("setup.cfg", ["tool:pytest"]),
)
USUAL_FILES = ("test_*.py", "*_test.py")


@dataclass(frozen=True)
class PytestSettings:
    source: str
    testpaths: tuple[str, ...]
    files: tuple[str, ...]
    functions: tuple[str, ...]
    skipped_folders: tuple[str, ...]
    options: tuple[str, ...]

    @property
    def selection(self) -> Selection:
        return read_selection(self.options)


def read_pytest_settings(tree: Tree) -> PytestSettings:
    source, section = next(filter(None, (_section(tree, *place) for place in _PLACES)), ("", {}))

    def words(key: str, *default: str) -> tuple[str, ...]:
        value = section.get(key, default)
        return tuple(shlex.split(value) if isinstance(value, str) else map(str, value))

    with reading(f"pytest's settings in {source}"):
        return PytestSettings(
            source,
            tuple(map(os.path.normpath, words("testpaths"))),
            words("python_files", *USUAL_FILES),
            words("python_functions", "test"),
            words("norecursedirs"),
            words("addopts"),
        )


def _section(tree: Tree, name: str, keys: list[str]) -> tuple[str, dict[str, Any]] | None:
    if not tree.has(name):
        return None
    section: Any = read_toml(tree.root / name) if name.endswith(".toml") else read_ini(tree, name)
    for key in keys:
        section = section.get(key) if isinstance(section, dict) else None
    return None if section is None and "pytest." not in name else (name, section or {})
