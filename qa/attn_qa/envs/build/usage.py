"""Which matrices have used a venv or a built wheel, and when. One home may serve many repositories."""

import os
from pathlib import Path

from attn_qa import files

USERS = files.Kind("a list of matrices", lambda content: content.startswith(b"/") and b"\n" not in content)


def beside(folder: Path, purpose: str) -> Path:
    """A file that outlives a rebuild of the folder."""
    return folder.with_name(f"{folder.name}.{purpose}")


def note(folder: Path, matrix: Path) -> None:
    """The caller holds the folder's lock."""
    paths = dict.fromkeys([*users(folder), matrix])
    files.write(beside(folder, "users"), b"\0".join(map(os.fsencode, paths)), USERS)


def users(folder: Path) -> list[Path]:
    file = beside(folder, "users")
    names = files.read(file, USERS).split(b"\0") if files.is_kind(file, USERS) else []
    return [Path(os.fsdecode(name)) for name in names if name]


def last_used(folder: Path) -> float:
    return max(path.stat().st_mtime for path in (folder, beside(folder, "users")) if path.exists())
