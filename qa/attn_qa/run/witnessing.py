"""Put the witness where a Python will find it, and tell it what to watch."""

import json
import mmap
import os
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from attn_qa import files, witness
from attn_qa.errors import QaError
from attn_qa.model.kernel import BUILT_IN, LIBRARIES, ONLY_IF_NAMED, UNWATCHABLE, KernelFamily
from attn_qa.witness import ranks
from attn_qa.witness.events import ALARM_FILE, RUN_VARIABLE, SETTINGS_FILE

PACKAGE = "attn_qa_plugin"
BUDGET = 2.0  # percent of a run's time, for checks beyond the first
_PTH = f"import os; {RUN_VARIABLE!r} in os.environ and __import__({PACKAGE!r}).start()\n"
_BUILT_IN_ENTRIES = {
    entry: {
        "family": family,
        "distributions": library.distributions,
        "loaded_by": library.loaded_by,
        "calls_others": library.only_if_named,
    }
    for family, library in LIBRARIES
    for entry in library.forward + library.backward
}


def install_in_venv(site_packages: Path) -> None:
    _copy(site_packages, {f"{PACKAGE}.pth": _PTH.encode()})


def install_on_path(folder: Path) -> None:
    """For a Python that is not ours to write to. `folder` goes first on its PYTHONPATH."""
    _copy(folder, {"sitecustomize.py": (Path(witness.__path__[0]) / "sitecustomize.py").read_bytes()})


def through_path(folder: Path, settings: dict[str, Any], variables: Mapping[str, str]) -> dict[str, str]:
    """Put the witness in `folder`, and name that in `settings` and in the variables that are returned."""
    ours = folder / "path"
    if os.pathsep in str(ours):
        raise QaError(
            f"TMPDIR is {folder.parent}, but PYTHONPATH cannot hold a colon; expected another folder"
        )
    install_on_path(ours)
    settings["python_path"] = str(ours)
    return {
        **variables,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ours), variables.get("PYTHONPATH")])),
    }


def _copy(folder: Path, starter: dict[str, bytes]) -> None:
    source = Path(witness.__path__[0])
    paths = [*source.rglob("*.py"), *source.rglob("*.cu")]
    contents = {f"{PACKAGE}/{path.relative_to(source)}": path.read_bytes() for path in paths}
    for name, content in (contents | starter).items():
        target = folder / name
        if not target.exists() or target.read_bytes() != content:
            files.write(target, content, files.OWN)


def describe_kernels(
    families: Mapping[str, KernelFamily], named: Collection[str], *, pytorch: bool, verify: bool
) -> dict[str, Any]:
    """Without `pytorch`, its own attention is watched only for the kernels that are `named`."""
    described = {}
    for name, family in families.items():
        built_in = family is BUILT_IN.get(name)
        if built_in and name in ONLY_IF_NAMED and name not in named:
            continue
        skipped = ("aten::", "torch.") if built_in and not pytorch and name not in named else ()
        entries = {
            direction: [entry for entry in getattr(family, direction) if not entry.startswith(skipped)]
            for direction in ("forward", "backward")
        }
        if any(entries.values()):
            described[name] = _described(family, entries, built_in=built_in, watched=True)
    watched = {entry for family in families.values() for entry in family.forward + family.backward}
    for name, family in UNWATCHABLE.items() if verify else ():
        entries = {"forward": [entry for entry in family.forward if entry not in watched], "backward": []}
        described.setdefault(name, _described(family, entries, built_in=True, watched=False))
    return described


def _described(family: KernelFamily, entries: Mapping[str, list[str]], **facts: bool) -> dict[str, Any]:
    own = {"family": family.arguments, "reader": family.reader, "distributions": family.distributions}
    names = [*entries["forward"], *entries["backward"]]
    return {
        **entries,
        **facts,
        "entries": {name: _BUILT_IN_ENTRIES[name] if facts["built_in"] else own for name in names},
        # A venv that attn-qa 0.1 built has a witness that reads these, and must live to say what it is.
        "distributions": family.distributions,
        "arguments": family.arguments,
    }


def new_seed() -> int:
    return secrets.randbelow(10**6)


def begin(folder: Path, settings: Mapping[str, object], variables: Mapping[str, str]) -> dict[str, str]:
    """Returns `variables`, with those that make a process report into `folder`."""
    defaults = {"seed": new_seed(), "budget": BUDGET}
    files.write(folder / SETTINGS_FILE, json.dumps({**defaults, **settings}), files.OWN)
    files.write(folder / ALARM_FILE, bytes(mmap.PAGESIZE), files.OWN)
    world = ranks.stated_rank(variables)[1]
    return {**variables, RUN_VARIABLE: str(folder), ranks.OUTER_WORLD_VARIABLE: str(world or "")}
