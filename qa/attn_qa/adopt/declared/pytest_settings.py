"""A project's own settings for pytest."""

import argparse
import glob
import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from attn_qa.adopt.tree import Tree, read_ini, reading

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
_GPU_MARKER = re.compile(r"(?!.*(skip|no_|non|without|cpu))\w*(gpu|cuda)\w*", re.IGNORECASE)
_PLUGINS = {"-n|--numprocesses": "pytest-xdist", "--cov": "pytest-cov", "--timeout": "pytest-timeout"}


@dataclass(frozen=True)
class PytestSettings:
    testpaths: list[str]
    gpu_markers: list[str]  # Among those that it registers.
    markers: str  # The -m in `addopts`.
    keywords: str  # Its -k.
    plugins: list[str]  # Without these, pytest refuses `addopts`.


def read_pytest_settings(tree: Tree) -> PytestSettings:
    source, section = next(filter(None, (_section(tree, *place) for place in _PLACES)), ("", {}))

    def entries(key: str, split: Any = shlex.split) -> list[str]:
        value = section.get(key, [])
        return list(map(str, split(value) if isinstance(value, str) else value))

    with reading(f"pytest's settings in {source}"):
        options = entries("addopts")
        parser = argparse.ArgumentParser(add_help=False)
        for flag in ("-m", "-k"):
            parser.add_argument(flag, nargs="?", default="", const="")
        selection, _ = parser.parse_known_args(options)
        paths = [glob.glob(path, root_dir=tree.root, recursive=True) for path in entries("testpaths")]
        names = [re.split("[:(]", line)[0].strip() for line in entries("markers", str.splitlines)]
    return PytestSettings(
        testpaths=[os.path.normpath(path) for matches in paths for path in sorted(matches)],
        gpu_markers=sorted(filter(_GPU_MARKER.fullmatch, names)),
        markers=selection.m,
        keywords=selection.k,
        plugins=[name for flags, name in _PLUGINS.items() if any(re.match(flags, each) for each in options)],
    )


def _section(tree: Tree, name: str, keys: list[str]) -> tuple[str, dict[str, Any]] | None:
    if not tree.has(name):
        return None
    section: Any = tree.toml(name) if name.endswith(".toml") else read_ini(tree, name)
    for key in keys:
        section = section.get(key) if isinstance(section, dict) else None
    return None if section is None and "pytest." not in name else (name, section or {})
