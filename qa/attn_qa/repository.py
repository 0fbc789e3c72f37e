"""What the gate and the workflow ask of git."""

import os
import subprocess
from pathlib import Path, PurePosixPath

from attn_qa.errors import QaError
from attn_qa.model.matrix import Matrix


def locate(matrix: Matrix) -> tuple[Path, PurePosixPath]:
    """The repository's root, and the matrix's folder inside it. Outside git the two are the same."""
    folder = matrix.root.resolve()
    root = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    return root, PurePosixPath(folder.relative_to(root).as_posix())


def commit(matrix: Matrix, revision: str) -> str:
    found = _git(matrix, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip()


def parents(matrix: Matrix) -> list[str]:
    return _git(matrix, "rev-parse", "HEAD^@").decode().split()


def file_at(matrix: Matrix, revision: str, path: Path) -> bytes | None:
    """The file as it was at `revision`, or None if there was none."""
    name, known = f"./{os.path.relpath(path, matrix.root.resolve())}", commit(matrix, revision)
    if not _git(matrix, "ls-tree", known, "--", name):
        return None
    return _git(matrix, "cat-file", "blob", f"{known}:{name}")


def _git(matrix: Matrix, *arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=matrix.root, capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise QaError(f"`git {' '.join(arguments)}` failed in {matrix.root}: {cause}")
    return done.stdout
