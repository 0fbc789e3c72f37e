"""Which commit a run tested."""

import os
import shutil
import subprocess
from pathlib import Path

from attn_qa.matrix import Matrix
from attn_qa.model.result import Concession


def _git(root: Path, *arguments: str) -> list[str]:
    if not shutil.which("git"):
        return []
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
    return [] if done.returncode else done.stdout.splitlines()


def commit_under_test(matrix: Matrix, ci_commit: str | None = None) -> tuple[str | None, list[Concession]]:
    """ATTN_QA_COMMIT serves a copy with no checkout. `git describe --dirty` style marks it as changed."""
    head = next(iter(_git(matrix.root, "rev-parse", "--verify", "HEAD")), None)
    stated = os.environ.get("ATTN_QA_COMMIT", "")
    commit = stated.removesuffix("-dirty") or head or ci_commit
    differences = ["ATTN_QA_COMMIT says so"] if stated.endswith("-dirty") else []
    if head:
        if commit != head:
            differences.append(f"the checkout is at {head}")
        differences += [line[3:] for line in _git(matrix.root, "status", "--porcelain", "-uno")]
        tests = [f"{folder}/*.py" for folder in matrix.test_folders]
        differences += _git(matrix.root, "ls-files", "--others", "--exclude-standard", "conftest.py", *tests)
    detail = "the files differ from the commit: " + ", ".join(differences[:5])
    return commit, [Concession(kind="dirty_tree", detail=detail)] if differences else []
