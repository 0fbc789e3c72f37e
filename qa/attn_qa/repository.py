"""What the gate and the workflow ask of git."""

import os
import subprocess
import sys
from pathlib import Path, PurePosixPath

from attn_qa.errors import QaError
from attn_qa.model.matrix import Matrix

_LINK, _SUBMODULE = b"120000", b"160000"  # Their modes in git.


def locate(matrix: Matrix) -> tuple[Path, PurePosixPath]:
    """The repository's root, and the matrix's folder inside it. Outside git the two are the same."""
    folder = matrix.root.resolve()
    root = root_of(folder)
    return root, PurePosixPath(folder.relative_to(root).as_posix())


def root_of(folder: Path) -> Path:
    return next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)


def commit(matrix: Matrix, revision: str) -> str:
    found = _git(matrix, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip()


def parents(matrix: Matrix) -> list[str]:
    return _git(matrix, "rev-parse", "HEAD^@").decode().split()


def merge_base(matrix: Matrix, revision: str) -> str:
    """Where HEAD left `revision`. If a shallow clone cannot tell, `revision` itself."""
    known = commit(matrix, revision)
    try:
        return _git(matrix, "merge-base", known, "HEAD").decode().strip()
    except QaError:
        print(
            f"This clone has no merge base of HEAD and {revision}, so its tip is the base.", file=sys.stderr
        )
        return known


def file_at(matrix: Matrix, revision: str, path: Path) -> bytes | None:
    """The file as it was at `revision`, through any link, or None if there was none."""
    name = f"{commit(matrix, revision)}:{os.path.relpath(path, locate(matrix)[0])}\n"
    answer = _git(matrix, "cat-file", "--batch=%(objecttype)", "--follow-symlinks", given=os.fsencode(name))
    kind, _, content = answer.partition(b"\n")
    return content[:-1] if kind == b"blob" else None


def changed_files(matrix: Matrix, revision: str) -> set[tuple[str, bool]]:
    """Each path that HEAD or the working tree has changed, and whether it is or was a link or a submodule."""
    # Spelled out, since the user's settings could hide a name or a submodule.
    options = ("--raw", "-z", "--no-renames", "--no-relative", "--ignore-submodules=dirty")
    found = set()
    for ends in ([commit(matrix, revision), "HEAD"], ["HEAD"]):
        entries = _git(matrix, "diff", *options, *ends, "--").split(b"\0")
        for about, name in zip(entries[::2], entries[1::2], strict=False):
            modes = about.removeprefix(b":").split()[:2]
            found.add((os.fsdecode(name), _LINK in modes or _SUBMODULE in modes))
    return found


def links(matrix: Matrix) -> list[str]:
    return _tracked(matrix, _LINK)


def is_in_submodule(matrix: Matrix, path: Path) -> bool:
    root = locate(matrix)[0]
    return any(path.resolve().is_relative_to(root / name) for name in _tracked(matrix, _SUBMODULE))


def submodule_moved(matrix: Matrix, revision: str, path: Path) -> bool:
    """Whether `path` lies in a submodule that was at another commit at `revision`."""
    root = locate(matrix)[0]
    return any(
        is_special and root / name in path.resolve().parents
        for name, is_special in changed_files(matrix, revision)
    )


def _tracked(matrix: Matrix, mode: bytes) -> list[str]:
    entries = _git(matrix, "ls-files", "--stage", "-z", "--full-name", "--", ":/").split(b"\0")
    return [os.fsdecode(entry.partition(b"\t")[2]) for entry in entries if entry.startswith(mode)]


def _git(matrix: Matrix, *arguments: str, given: bytes = b"") -> bytes:
    done = subprocess.run(["git", *arguments], cwd=matrix.root, input=given, capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise QaError(f"`git {' '.join(arguments)}` failed in {matrix.root}: {cause}")
    return done.stdout
