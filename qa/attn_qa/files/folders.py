"""Folders that attn-qa makes and later deletes whole. A mark inside tells them from the user's own."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from attn_qa import files

MARK = ".made-by-attn-qa"
Recogniser = Callable[[Path], bool]
"""Tells a folder that has no mark for ours, by what it holds."""


def is_ours(folder: Path, recognises: Recogniser | None = None) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    return (folder / MARK).is_file() or bool(recognises and recognises(folder))


def mark(folder: Path) -> None:
    files.write(folder / MARK, "attn-qa made this folder, and may delete it with all it holds.\n", files.OWN)


def start_afresh(folder: Path, name: str, recognises: Recogniser | None = None) -> None:
    """Leave an empty folder of ours there, or refuse if another is in the way. `name` is like "a venv"."""
    if is_ours(folder, recognises):
        remove(folder)
    elif os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir() or any(folder.iterdir())):
        raise files.FileError(
            f"{folder} is not {name} that attn-qa made, and would be lost. "
            "Move it away, or set ATTN_QA_HOME to another folder"
        )
    mark(folder)


def remove(folder: Path) -> None:
    """One that `is_ours`. The mark goes last, so that what an interruption leaves can still be told."""
    with contextlib.suppress(files.FileError):  # A full disk must not keep space from being freed.
        if not (folder / MARK).exists():
            mark(folder)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != MARK:
            entry.unlink()
    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder, which `attn-qa clean` can tell if a kill leaves it behind."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix="scratch-") as name:
        mark(Path(name))
        yield Path(name)
