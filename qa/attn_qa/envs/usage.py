"""Which matrices have used a venv or a built wheel, and when. One home may serve many repositories."""

import os
from pathlib import Path


def beside(folder: Path, purpose: str) -> Path:
    """A file that outlives a rebuild of the folder."""
    return folder.with_name(f"{folder.name}.{purpose}")


def note(folder: Path, matrix: Path) -> None:
    """The caller holds the folder's lock."""
    beside(folder, "users").write_bytes(b"\0".join(map(os.fsencode, dict.fromkeys([*users(folder), matrix]))))


def users(folder: Path) -> list[Path]:
    file = beside(folder, "users")
    return (
        [Path(os.fsdecode(name)) for name in file.read_bytes().split(b"\0") if name] if file.exists() else []
    )


def last_used(folder: Path) -> float:
    return max(path.stat().st_mtime for path in (folder, beside(folder, "users")) if path.exists())
