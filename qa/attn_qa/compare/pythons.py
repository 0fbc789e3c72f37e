"""Existing Pythons as the sides of a comparison. Nothing is installed in them."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from attn_qa.compare.targets import SHOWN, Host
from attn_qa.compare.worker import Target
from attn_qa.envs.interpreter import probe
from attn_qa.errors import QaError
from attn_qa.installed import on_path
from attn_qa.matrix import Matrix
from attn_qa.model.kernel import GENERATIONS
from attn_qa.run import variables


def targets(
    matrix: Matrix, given: Sequence[str], host: Host, taken: Collection[str]
) -> dict[str, list[Target]]:
    """By the path as it was given: one for each FlashAttention that it holds, or else for PyTorch's own."""
    found: dict[str, list[Target]] = {}
    labels = set(taken)
    for text in dict.fromkeys(given):
        python = _executable(text)
        packages = on_path(probe(python, user_site=True).path)
        if "torch" not in packages:
            raise QaError(f"--python {text} has no torch; expected a Python that can run attention")
        held = sorted({generation for name, generation in GENERATIONS.items() if name in packages})
        generations = (held if host.gpu else []) or ["none"]
        versions = {name: packages[name].version for name in SHOWN if name in packages}
        settings = variables.inherited(matrix) | variables.existing(python) | host.variables
        found[text] = []
        for generation in generations:
            label = _unused(_name(python) + f".{generation}" * (len(generations) > 1), labels)
            labels.add(label)
            found[text].append(Target(label, python, settings, generation, versions=versions))
    return found


def _executable(text: str) -> Path:
    """Links are not followed, as that would lead out of a venv."""
    place = os.path.expanduser(text)
    python = shutil.which(os.path.join(place, "bin", "python") if os.path.isdir(place) else place)
    if python is None:
        raise QaError(f"--python {text} is not found; expected a Python, or the folder of its environment")
    return Path(python).absolute()


def _name(python: Path) -> str:
    """Its environment's folder, or the project's where that is only called .venv."""
    folders = [part for part in python.parent.parts[1:] if part not in ("bin", ".venv", "venv", "..")]
    return re.sub(r"[^\w.-]+", "_", folders[-1] if folders else python.name)


def _unused(name: str, taken: Collection[str]) -> str:
    names = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 2))]
    return next(each for each in names if each not in taken)
