"""The Pythons that a command ran, and their packages."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.installed import markers_for, on_path, requirements_of, source_url
from attn_qa.model.observed import Package, Python
from attn_qa.watch.variables import without_credentials

Event = dict[str, Any]


def pythons(events: Iterable[Event]) -> tuple[Python, ...]:
    """A launcher such as conda has a Python of its own, which says nothing about the tests."""
    by_prefix: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_prefix[event["prefix"]].append(event)
    testing = [own for own in by_prefix.values() if any({"torch", "_pytest"} & {*e["modules"]} for e in own)]
    return tuple(map(_python, testing or by_prefix.values()))


def _python(events: Sequence[Event]) -> Python:
    executable, version = events[0]["executable"], events[0]["version"]
    modules = {name: file for event in events for name, file in event["modules"].items()}
    files = {*modules.values(), *(file for event in events for file in event["libraries"])}
    folders = dict.fromkeys(Path(folder) for event in events for folder in event["path"])
    found = on_path(folder for folder in folders if folder.name.endswith("-packages"))
    requires = _requirements(found, markers_for(version))
    usual = shutil.which("python3") or shutil.which("python") or ""
    return Python(
        executable=executable,
        version=version,
        on_path=os.path.realpath(os.path.dirname(usual)) == os.path.realpath(os.path.dirname(executable)),
        packages=tuple(_package(name, found[name], requires[name], files, modules) for name in sorted(found)),
        hidden=tuple(sorted(_hidden(modules))),
    )


def _requirements(
    installed: Mapping[str, metadata.Distribution], markers: Mapping[str, str]
) -> dict[str, list[Requirement]]:
    """Of each package, with the extras that another asks of it."""
    extras: dict[str, set[str]] = defaultdict(set)
    found = {name: list(requirements_of(each, markers)) for name, each in installed.items()}
    for requirement in (each for own in found.values() for each in own):
        extras[canonicalize_name(requirement.name)] |= requirement.extras
    return found | {
        name: list(requirements_of(each, markers, extras[name]))
        for name, each in installed.items()
        if extras[name]
    }


def _package(
    name: str,
    installed: metadata.Distribution,
    requires: Sequence[Requirement],
    files: set[str],
    modules: Collection[str],
) -> Package:
    direct = json.loads(installed.read_text("direct_url.json") or "{}")
    installer = (installed.read_text("INSTALLER") or "").strip()
    url = source_url(installed) if installer != "conda" else None  # conda keeps where it was built.
    editable = bool(direct.get("dir_info", {}).get("editable"))
    if record := installed.read_text("RECORD"):
        site = str(installed.locate_file(""))
        paths = [line.partition(",")[0] for line in record.splitlines()]
        folders = {site, os.path.realpath(site)}  # The system names a library by its real path.
        used = any(f"{folder}/{path}" in files for folder in folders for path in paths)
    else:  # As Debian's and some of conda's packages are.
        used = any(top in modules for top in (installed.read_text("top_level.txt") or name).split())
    return Package(
        name=name,
        version=installed.version,
        installer=installer,
        url=url and without_credentials(url),
        editable=editable,
        requires=tuple(str(each) for each in requires if not each.url),
        used=used or editable,
    )


def _hidden(modules: dict[str, str]) -> Iterator[str]:
    for name, file in modules.items():
        namesakes = [path for path in (Path(name, "__init__.py"), Path(f"{name}.py")) if os.path.isfile(path)]
        if namesakes and os.path.realpath(file) != os.path.realpath(namesakes[0]):
            yield name
