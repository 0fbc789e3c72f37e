"""Borrowing torch from the machine's image, file by file, so that nothing else in it shows."""

import contextlib
import csv
import io
import os
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa import files
from attn_qa.envs.audit.installed import Distribution, by_name, is_kernel_package
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import text_hash
from attn_qa.envs.interpreter import Interpreter, probe
from attn_qa.envs.lock.lockfile import Pin, asked_for, dependencies
from attn_qa.installed import requirements_of
from attn_qa.matrix import Environment

# The image's own scripts start the image's Python, and `torchrun` would then test the image's packages.
SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {head}

if __name__ == "__main__":
    sys.exit({function}())
"""


@dataclass(frozen=True)
class Image:
    interpreter: Interpreter
    distributions: Mapping[str, Distribution]

    @property
    def identity(self) -> str:
        """Changes when anything is installed into the image."""
        infos = (distribution.info for distribution in self.distributions.values())
        return text_hash(repr([(str(info), info.stat().st_mtime_ns) for info in infos]))

    def lend(self, pins: Mapping[str, Pin], environment: Environment) -> dict[str, Distribution]:
        """torch, what `borrow` lists, and all that those need by the lock's account or the image's."""
        lent: dict[str, Distribution] = {}
        waiting: list[tuple[str, frozenset[str]]] = [
            (name, frozenset()) for name in {*borrowable(pins, environment), *environment.borrow}
        ]
        seen = set()
        while waiting:
            name, extras = item = waiting.pop()
            if item in seen or name not in self.distributions or _stays_locked(name, environment):
                continue
            seen.add(item)
            lent[name] = self.distributions[name]
            for requirement in requirements_of(lent[name].metadata, self.interpreter.markers, extras):
                waiting.append((canonicalize_name(requirement.name), frozenset(requirement.extras)))
        return lent


def borrowable(pins: Mapping[str, Pin], environment: Environment) -> set[str]:
    """The pins that an image stands in for, as far as the lock alone can tell."""
    if "torch" not in pins:
        return set()
    locked = {name for name in pins if _stays_locked(name, environment)}
    return dependencies(pins, ["torch", *environment.borrow], stop_at=locked)


def not_borrowed(pins: Mapping[str, Pin], environment: Environment, borrowed: Collection[str]) -> set[str]:
    """The pins to install beside `borrowed`. What only those need is left out, unless it is overridden."""
    return dependencies(pins, asked_for(pins) | _overridden(environment), stop_at=borrowed)


def find_image(python: str | None, version: str | None) -> Image:
    """The named Python, or else the first that holds torch: our own, then each on PATH."""
    tried = []
    for interpreter in [probe(python)] if python else _candidates():
        found = {
            name: item for folder in reversed(interpreter.path) for name, item in by_name(folder).items()
        }
        if "torch" in found and interpreter.is_version(version):
            return Image(interpreter, found)
        fault = f"is Python {interpreter.version}, not {version}" if "torch" in found else "has no torch"
        tried.append(f"{interpreter.executable} {fault}")
    raise BrokenEnvironment(
        f"ATTN_QA_TORCH=image, but {'; '.join(dict.fromkeys(tried))}. "
        "Set ATTN_QA_IMAGE_PYTHON to the Python that holds the image's torch."
    )


def link(borrowed: Iterable[Distribution], site: Path, python: Path, version: str) -> None:
    """Link each file, never a folder: uv and Python would write through a linked folder into the image."""
    bytecode = f".cpython-{version.replace('.', '')}.pyc"
    taken: set[str] = set()
    for distribution in borrowed:
        if not distribution.files:
            raise BrokenEnvironment(f"The image's {distribution} has no RECORD, so it cannot be borrowed.")
        source, record = distribution.info.parent, f"{distribution.info.name}/RECORD"
        paths = [record, *_write_scripts(distribution, site, python)]
        taken.update(paths)
        for listed, _, _ in distribution.files:
            folder, name = os.path.split(listed)
            outside = listed.startswith(("..", "/"))
            path = os.path.relpath(python.with_name(name), site) if outside else listed
            if path in taken or (outside and os.path.basename(folder) != "bin"):
                continue
            if _link(
                f"{source}/{listed}" if not outside else os.path.normpath(source / listed), f"{site}/{path}"
            ):
                taken.add(path)
                paths.append(path)
            if name.endswith(".py") and not outside:
                cached = os.path.join(folder, "__pycache__", name[:-3] + bytecode)
                _link(f"{source}/{cached}", f"{site}/{cached}")
        # No hashes: images patch their files, and what they hold is theirs to answer for.
        rows = io.StringIO()
        csv.writer(rows, lineterminator="\n").writerows((path, "", "") for path in paths)
        files.write(site / record, rows.getvalue(), files.OWN)


def _stays_locked(name: str, environment: Environment) -> bool:
    """Whether the lock's version is used even if torch needs the package and the image has it."""
    if name == "torch" or name in environment.borrow:
        return False
    return is_kernel_package(name) or name in _overridden(environment)


def _overridden(environment: Environment) -> set[str]:
    return {canonicalize_name(Requirement(text).name) for text in environment.overrides}


def _link(source: str, target: str) -> bool:
    if not os.path.isfile(source):  # Images strip headers and static libraries.
        return False
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with contextlib.suppress(FileExistsError):  # A locked package owns it too, which the audit reports.
        os.symlink(source, target)
    return True


def _write_scripts(distribution: Distribution, site: Path, python: Path) -> Iterator[str]:
    for entry in distribution.metadata.entry_points.select(group="console_scripts"):
        script = python.with_name(entry.name)
        if not os.path.lexists(script):
            quoted = "'" + shlex.quote(str(python)).removeprefix("'").removesuffix("'") + "'"
            head = entry.attr.partition(".")[0]
            text = SCRIPT.format(python=quoted, module=entry.module, head=head, function=entry.attr)
            files.write(script, text, files.OWN, mode=0o755)
            yield os.path.relpath(script, site)


def _candidates() -> Iterator[Interpreter]:
    on_path = (Path(folder, name) for folder in os.get_exec_path() for name in ("python3", "python"))
    for python in dict.fromkeys([Path(sys.executable), *filter(os.path.isfile, on_path)]):
        with contextlib.suppress(BrokenEnvironment):
            yield probe(python)
