"""Keep FA4's compiled kernels between processes."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from attn.backends.base import distribution_version

_ENABLED = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"
_FOLDER = "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"


def configure() -> None:
    """Turn the disk cache on, unless the user has turned it off. FA4 reads both variables at import.

    FA4's own key covers its sources, Python, the DSL and tvm-ffi, but not quack, so the folder names that.
    """
    if os.environ.get(_ENABLED, "1") != "1":
        return
    given = os.environ.get(_FOLDER)
    # A parent process may have passed on the folder for its own quack.
    if not given or Path(given).match("attn/fa4/quack-*"):
        try:
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = root / "attn" / "fa4" / f"quack-{distribution_version('quack-kernels')}"
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError):  # no home, or none to write in
            return  # not FA4's default instead: that loads machine code from a shared temporary folder
        os.environ[_FOLDER] = str(folder)
    os.environ[_ENABLED] = "1"
