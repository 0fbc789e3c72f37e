"""The variables that say where environments live and where their packages come from."""

import os
from pathlib import Path

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.matrix import Matrix


def home(matrix: Matrix) -> Path:
    """The folder for venvs, built wheels and kernel caches."""
    return Path(os.environ.get("ATTN_QA_HOME") or matrix.root / ".nox").expanduser().absolute()


def results() -> Path | None:
    return Path(text).expanduser().absolute() if (text := os.environ.get("ATTN_QA_RESULTS")) else None


def wheelhouse() -> Path | None:
    if not (text := os.environ.get("ATTN_QA_WHEELHOUSE")):
        return None
    folder = Path(text).expanduser().absolute()
    if not folder.is_dir():
        raise BrokenEnvironment(
            f"ATTN_QA_WHEELHOUSE is {folder}, which is no folder. Run `attn-qa wheelhouse`."
        )
    if "#" in str(folder):
        raise BrokenEnvironment(f"ATTN_QA_WHEELHOUSE is {folder}, and uv ends a path at a `#`. Rename it.")
    return folder


def torch_from_image() -> bool:
    mode = os.environ.get("ATTN_QA_TORCH") or "lock"
    if mode not in ("lock", "image"):
        raise BrokenEnvironment(f"ATTN_QA_TORCH is {mode!r}; expected `image`, or `lock`, the default.")
    return mode == "image"


def image_python() -> str | None:
    return os.environ.get("ATTN_QA_IMAGE_PYTHON") or None
