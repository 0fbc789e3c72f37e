"""Damage that shows in an environment's files: shared, missing and changed ones, and a shadowed `utils`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from attn.doctor import probe
from attn.doctor.probing import Distribution, Failure, Inventory, Prober, SharedFiles
from attn.doctor.repairs import Repairs
from attn.doctor.report import GENERATIONS, Finding
from attn.doctor.rules import fa4_rules

_EXPOSES_UTILS = SpecifierSet("<4.8.1", prereleases=True)
_HELPER_FOLDERS = (".", "tests", "test")


def clashes(inventory: Inventory, required: Collection[str]) -> Iterator[tuple[SharedFiles, Distribution]]:
    """The shared files that matter, each with the one owner that their repair keeps."""
    wanted = [name for generation in required for name in GENERATIONS.get(generation, ())]
    for shared in inventory.shared:
        if shared.identical or _overlay(shared):  # namespace packages share empty files
            continue
        kernels = [name for name in reversed(shared.owners) if name.startswith(probe.AUDITED)]
        kept = next(name for name in (*wanted, *kernels, *shared.owners) if name in shared.owners)
        yield shared, inventory.distributions[kept]


def shared_files(
    inventory: Inventory, repairs: Repairs, required: Collection[str]
) -> Iterator[tuple[list[str], Finding]]:
    """Each clash, with the distributions that its repair covers."""
    for shared, kept in clashes(inventory, required):
        owners = [inventory.distributions[name] for name in shared.owners]
        message = f"{' and '.join(map(str, owners))} both own {_count(shared.files)}"
        losers = [item for item in owners if set(item.changed) & set(shared.files)]
        if losers:
            message += f", and those of {' and '.join(map(str, losers))} were overwritten"
        yield (
            shared.owners,
            Finding(
                kind="shared-files",
                severity="error" if kept.name.startswith(probe.AUDITED) else "warning",
                message=f"{message}. The repair keeps {kept.name}; give the other an environment of its own",
                files=shared.files,
                repair=repairs.keep_only(kept, shared.owners),
            ),
        )


def overwritten_dsl(inventory: Inventory, repairs: Repairs) -> Iterator[tuple[list[str], Finding]]:
    """An installer that unpacks the parts side by side, as uv does, may leave any mixture of their files."""
    for shared in inventory.shared:
        if shared.identical or (name := _overlay(shared)) is None:
            continue
        top = inventory.distributions[name]
        if lost := sorted(set(top.changed) & set(shared.files)):
            others = " and ".join(
                str(inventory.distributions[each]) for each in shared.owners if each != name
            )
            message = (
                f"{top} shares files with {others}, and must be installed last: "
                f"its own were overwritten in {_count(lost)}, so kernels may not compile"
            )
            repair = repairs.reinstall(top)
            yield shared.owners, Finding(kind="shared-files", message=message, files=lost, repair=repair)


def _overlay(shared: SharedFiles) -> str | None:
    """Before 4.6, the DSL's part for CUDA 13 is meant to overwrite its base."""
    if not all(name.startswith(f"{fa4_rules.DSL}-libs-") for name in shared.owners):
        return None
    return max((name for name in shared.owners if re.search(r"-cu\d+$", name)), default=None)


def damaged_files(inventory: Inventory, repairs: Repairs) -> Iterator[tuple[list[str], Finding]]:
    shared = {file for group in inventory.shared if not group.identical for file in group.files}
    for item in inventory.audited:
        if item.missing:
            message = f"{item} is installed, and lacks {_count(item.missing)}"
            if all("/flash_attn/cute/" in file for file in item.missing):
                message += ": flash-attn and flash-attn-4 share them, so uninstalling either deletes them"
            finding = Finding(
                kind="missing-files", message=message, files=[*item.missing], repair=repairs.reinstall(item)
            )
            yield [item.name], finding
        if changed := [file for file in item.changed if file not in shared]:
            # People patch Python on purpose.
            message = f"{item} differs from what was installed in {_count(changed)}"
            finding = Finding(
                kind="changed-files",
                severity="error" if item.in_fa4_stack and any(map(is_library, changed)) else "warning",
                message=message,
                files=changed,
                repair=repairs.reinstall(item),
            )
            yield [item.name], finding


def shadowed_utils(prober: Prober, inventory: Inventory, repairs: Repairs) -> Iterator[Finding]:
    """An installed `utils` beats a `utils/` that has no __init__.py, even at the front of the path."""
    owner = next((item for item in inventory.distributions.values() if item.has_utils), None)
    dsl = inventory.distributions.get(fa4_rules.DSL)
    exposed = owner is None and dsl is not None and any(_EXPOSES_UTILS.filter([dsl.version]))
    answer = prober.ask("utils_location", *(["cutlass"] if exposed else []))
    if isinstance(answer, Failure) or answer["path"] is None:
        return
    path = Path(answer["path"])
    if owner is not None:
        message, repair = f"{owner} installs a top-level `utils`", repairs.uninstall(owner.name)
    elif exposed and "cutlass" in path.parts:
        message, repair = f"importing {dsl} exposes a top-level `utils`", repairs.tested_stack()
    else:
        return  # the project's own, through PYTHONPATH or an editable install
    folders = [Path(folder, "utils").absolute() for folder in _HELPER_FOLDERS]
    hidden = [folder for folder in folders if folder.is_dir() and not (folder / "__init__.py").exists()]
    if hidden := [folder for folder in hidden if any(folder.glob("*.py"))]:
        yield Finding(
            kind="shadowed-utils",
            message=f"{message}, which hides {' and '.join(map(str, hidden))}",
            files=[str(path)],
            repair=[shlex.join(["touch", *(str(folder / "__init__.py") for folder in hidden)])],
        )
    else:
        yield Finding(
            kind="shadowed-utils",
            severity="warning",
            message=f"{message}, which hides any that is later on the path or has no __init__.py",
            files=[str(path)],
            repair=repair,
        )


def is_library(file: str) -> bool:
    return re.search(r"\.(so|a)(\.\d+)*$", file) is not None


def _count(files: Sequence[str]) -> str:
    return files[0] if len(files) == 1 else f"{len(files)} files under {os.path.commonpath(files)}"
