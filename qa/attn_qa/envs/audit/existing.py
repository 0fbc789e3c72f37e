"""The audit of a Python that is not ours. An image patches and strips its files, and answers for that."""

import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from attn_qa.envs.audit.integrity import is_hash
from attn_qa.envs.audit.packages import HUB_LOADER
from attn_qa.envs.files import file_hash
from attn_qa.installed import source_path
from attn_qa.matrix import Environment
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.wording import some

Installed = Mapping[str, metadata.Distribution]
_FA4_FOLDER = "flash_attn/cute/"  # FA2 ships an early copy, and never runs it.


def problems(environment: Environment, installed: Installed, root: Path) -> Iterator[str]:
    generation = environment.generation
    for name in sorted(installed.keys() & GENERATIONS.keys()):
        if (other := GENERATIONS[name]) not in (generation, *environment.alongside):
            found = f"it holds {name} {installed[name].version} ({other.upper()})"
            yield f"{found}, and its generation is {generation}. Remove that, or list {other} in `alongside`"
    own = [name for name in installed if GENERATIONS.get(name) == generation]
    if environment.hub_kernel:
        if HUB_LOADER not in installed:
            yield f"its {generation.upper()} comes from `hub_kernel`, and {HUB_LOADER} is not installed"
    elif generation != "none" and not own:
        yield f"its generation is {generation}, and no {generation.upper()} is installed"
    else:
        for name in own:
            yield from _overwritten(name, installed)
    project = (root / environment.project_path).resolve()
    if environment.project != "none" and project not in map(source_path, installed.values()):
        yield (
            f"it says `project: {environment.project}`, and holds no package from {project}. "
            "Install that first, as in the architecture's `setup`"
        )


def _overwritten(name: str, installed: Installed) -> Iterator[str]:
    """Files of one generation in whose place another generation's wheel has put its own."""
    own = _hashes(installed[name])
    for other in sorted(installed.keys() & GENERATIONS.keys() - {name}):
        theirs = _hashes(installed[other])
        lost = [
            path
            for path in sorted(own.keys() & theirs.keys())
            if own[path] != theirs[path] and not (GENERATIONS[name] == "fa2" and path.startswith(_FA4_FOLDER))
            if os.path.isfile(file := str(installed[name].locate_file(path)))
            if is_hash(file_hash(file), theirs[path])
        ]
        if lost:
            yield f"{other} has overwritten {some(lost)} of {name}. Install {name} again, after it"


def _hashes(distribution: metadata.Distribution) -> dict[str, str]:
    return {str(file): file.hash.value for file in distribution.files or () if file.hash}
