"""What a suite is given to run in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attn_qa.envs.wheelhouse.manifest import Manifest

ConcessionKind = Literal["cut_down_wheel", "image_torch", "unhashed_wheel", "unlocked"]


@dataclass(frozen=True)
class Venv:
    """An environment that has passed its audit."""

    name: str
    path: Path
    python: Path
    python_version: str
    site_packages: Path
    versions: dict[str, str]
    lock_hash: str
    manifests: tuple[Manifest, ...]
    borrowed: dict[str, str]
    concessions: dict[ConcessionKind, str]
    timings: dict[str, float]
    reused: bool
