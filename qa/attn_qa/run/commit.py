"""Which commit a run tested, and how the files that it used differ from that commit."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from attn_qa.matrix import Matrix
from attn_qa.model.result import Concession
from attn_qa.model.wording import some


class _GitFailed(Exception):
    pass


class Checkout:
    """ATTN_QA_COMMIT serves a copy with no checkout. `git describe --dirty` style marks it as changed."""

    def __init__(self, matrix: Matrix, ci_commit: str | None = None) -> None:
        self._matrix = matrix
        self._top = next(
            (each for each in (matrix.root, *matrix.root.parents) if (each / ".git").exists()), None
        )
        stated = os.environ.get("ATTN_QA_COMMIT", "")
        self._differences = {"ATTN_QA_COMMIT says so"} if stated.endswith("-dirty") else set()
        self._head: str | None = None
        self._times: dict[str, int] | None = None
        if self._top:
            with self._noting_failure():
                self._head = self._git("rev-parse", "--verify", "HEAD")[0].strip()
        self.commit = stated.removesuffix("-dirty") or self._head or ci_commit
        self._compare()

    def tests_begin(self) -> None:
        """From here on, an edit shows even if it is undone. A build before this may rewrite its own files."""
        if self._head and self._times is None:
            with self._noting_failure():
                self._times = self._modified(self._git("ls-files", "-z", "--recurse-submodules"))

    def concessions(self, settings: Iterable[str] = (), modules: Iterable[str] = ()) -> list[Concession]:
        """`settings` are pytest's configuration and conftest files, and `modules` what it imported."""
        if self._top and self._times is not None:
            self._compare()
            now = self._modified(self._times)
            self._differences |= {
                f"{name} (edited during the run)"
                for name in self._times
                if now.get(name) != self._times[name]
            }
            with self._noting_failure():
                self._differences.update(self._untracked(self._top, self._times, settings, modules))
        detail = f"the files differ from the commit: {some(self._differences)}"
        return [Concession(kind="dirty_tree", detail=detail)] if self._differences else []

    def _compare(self) -> None:
        if not self._head:
            return
        with self._noting_failure():
            if (head := self._git("rev-parse", "--verify", "HEAD")[0].strip()) != self.commit:
                self._differences.add(f"the checkout is at {head}")
            changed = self._git(
                "status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=none"
            )
            self._differences.update(line[3:] for line in changed)
            root = self._matrix.root
            tests = [root / "conftest.py", *(root / folder / "*.py" for folder in self._matrix.test_folders)]
            self._differences.update(
                self._git("ls-files", "-z", "--others", "--exclude-standard", *map(str, tests))
            )
            # git status does not look at a file marked assume-unchanged or skip-worktree.
            hidden = [line[2:] for line in self._git("ls-files", "-z", "-v") if line[0] in "hsS"]
            self._differences.update(f"{name} (hidden from git)" for name in self._modified(hidden))

    def _untracked(
        self, top: Path, tracked: Iterable[str], settings: Iterable[str], modules: Iterable[str]
    ) -> Iterator[str]:
        """An ignored module may be a build's output. An ignored setting still decides which tests run."""
        known = set(tracked)
        for file in settings:
            if not {os.path.relpath(file, top), os.path.relpath(os.path.realpath(file), top)} & known:
                yield os.path.relpath(file, top)
        if others := {os.path.relpath(file, top) for file in modules if file.endswith(".py")} - known:
            yield from others.intersection(
                self._git("ls-files", "-z", "--others", "--exclude-standard", "*.py")
            )

    def _modified(self, names: Iterable[str]) -> dict[str, int]:
        times = {}
        for name in names:
            with contextlib.suppress(OSError):
                times[name] = os.lstat(f"{self._top}/{name}").st_mtime_ns
        return times

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (_GitFailed, OSError) as error:
            self._differences.add(f"git cannot tell ({error})")

    def _git(self, *arguments: str) -> list[str]:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=self._top, capture_output=True)
        if done.returncode:
            raise _GitFailed(done.stderr.decode(errors="replace").strip().partition("\n")[0])
        return [name for name in done.stdout.decode(errors="replace").split("\0") if name]
