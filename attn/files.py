"""Every file that attn writes, and every one that it is given to read."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 20 * 2**20


class BadFile(ValueError):
    """A file that this release cannot read, or must not replace."""


class Kind(NamedTuple):
    name: str  # as in "it is not ..."
    matches: Callable[[bytes], object]  # true for the content of such a file


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise BadFile(f"{path}: it is larger than {MOST_BYTES >> 20} MiB, the most that attn reads")
    return content


def check_writable(path: Path, kind: Kind) -> None:
    """Raise what `write` would, ahead of any long work."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target):
        if not target.is_file() or not _is_empty_or_of(kind, target):
            raise BadFile(f"{path} exists, and is not {kind.name}; move it away, or choose another name")
        if not os.access(target, os.W_OK):
            raise BadFile(f"{path} is read-only")
    folder = next(each for each in target.parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise BadFile(f"{path}: {folder} is no folder that can be written to")


def write(path: Path, content: bytes, kind: Kind) -> None:
    """Whole or not at all, and over no file of another kind. It follows a link, and keeps the mode."""
    check_writable(path, kind)
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".attn-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _is_empty_or_of(kind: Kind, path: Path) -> bool:
    try:
        content = read(path)
        return not content or bool(kind.matches(content))
    except BadFile:
        return False
