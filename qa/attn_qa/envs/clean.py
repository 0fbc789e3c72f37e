"""Finding what no matrix uses in ATTN_QA_HOME, which may serve several repositories at once."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from attn_qa.envs import settings, usage
from attn_qa.envs.file_locks import if_free
from attn_qa.envs.stamp import discard_stamp, read_stamp
from attn_qa.envs.variants import each_variant, environment_of
from attn_qa.matrix import Environment, Matrix, MatrixError, load

DAY = 24 * 3600
KernelCache = Callable[[Mapping[str, str]], Path]
"""Where a venv with these versions keeps its compiled kernels."""


@dataclass(frozen=True)
class Verdict:
    path: Path
    freed: bool
    reason: str
    size: int = 0
    """The bytes that nothing else links to."""


class Cleaner:
    def __init__(self, matrix: Matrix, *, days: float, dry_run: bool, kernel_cache: KernelCache) -> None:
        self._matrix, self._days, self._dry_run, self._kernel_cache = matrix, days, dry_run, kernel_cache
        self._home = settings.home(matrix)
        self._environments = cache(_environments)
        self._kept_wheels, self._kept_caches = set[str](), set[Path]()

    def clean(self) -> Iterator[Verdict]:
        home = self._home
        for folder in (*_folders(home / "venvs"), *_folders(home / "canary")):
            if folder == home / "canary" / "results":
                yield from (self._free(each, self._idle) for each in _folders(folder) if self._is_idle(each))
            elif usage.beside(folder, "preparing").exists():
                yield (verdict := self._locked(folder, ("preparing", "in-use"), self._judge_venv))
                if not verdict.freed and (stamp := read_stamp(folder)):
                    self._kept_wheels.update(manifest.sha256[:16] for manifest in stamp.manifests)
                    versions = {name: identity.split()[0] for name, identity in stamp.identities.items()}
                    self._kept_caches.add(self._kernel_cache(versions))
        for folder in _folders(home / "wheels"):
            yield self._locked(folder, ("lock",), self._judge_wheel)
        for folder in _folders(self._kernel_cache({}).parent):
            if folder not in self._kept_caches:
                yield self._free(folder, "no venv has the compiler that it is from")
        for folder in _folders(home):
            if folder.name.startswith("scratch-") and time.time() - usage.last_used(folder) > 2 * DAY:
                yield self._free(folder, "a run that was killed left it")

    @property
    def _idle(self) -> str:
        return f"unused for {self._days:g} days"

    def _is_idle(self, folder: Path) -> bool:
        return time.time() - usage.last_used(folder) >= self._days * DAY

    def _locked(self, folder: Path, locks: tuple[str, ...], judge: Callable[[Path], Verdict]) -> Verdict:
        try:
            with contextlib.ExitStack() as stack:
                for purpose in locks:
                    stack.enter_context(if_free(usage.beside(folder, purpose)))
                if (verdict := judge(folder)).freed and not self._dry_run:
                    for purpose in ("users", *reversed(locks)):
                        usage.beside(folder, purpose).unlink(missing_ok=True)
                return verdict
        except BlockingIOError:
            return Verdict(folder, False, "a run is using it")
        except PermissionError:
            return Verdict(folder, False, "it is another user's")

    def _judge_venv(self, folder: Path) -> Verdict:
        if claim := self._claim(folder, lambda environment: environment.label == folder.name):
            return Verdict(folder, False, claim)
        if self._is_unknown(folder) and not self._is_idle(folder):
            return Verdict(folder, False, f"another repository may use it; it goes when {self._idle}")
        if not self._dry_run:
            discard_stamp(folder)  # First, so that what an interruption leaves is never taken for a venv.
            (self._home / "logs" / f"{folder.name}.log").unlink(missing_ok=True)
        return self._free(folder, "no matrix has that environment")

    def _judge_wheel(self, folder: Path) -> Verdict:
        """It may have taken hours to build, so any doubt keeps it until it has long been idle."""
        if any(build.name in self._kept_wheels for build in _folders(folder)):
            return Verdict(folder, False, "a venv holds it")

        def asks_for_it(environment: Environment) -> bool:
            return any(
                folder.name.startswith(f"{each.name}-{each.version}-") for each in environment.external
            )

        claim = self._claim(folder, asks_for_it)
        if not claim and not self._is_unknown(folder) and all(map(os.path.exists, usage.users(folder))):
            return self._free(folder, "no matrix asks for that version")
        if self._is_idle(folder):
            return self._free(folder, f"no venv holds it, and it is {self._idle}")
        return Verdict(
            folder, False, f"{claim or 'another repository may use it'}; it goes when {self._idle}"
        )

    def _claim(self, folder: Path, uses: Callable[[Environment], bool]) -> str | None:
        for path in dict.fromkeys([self._matrix.path.absolute(), *usage.users(folder)]):
            environments = self._environments(path)
            if environments is None:
                return f"{path} has used it, and cannot be read"
            if any(map(uses, environments)):
                return f"{path} uses it"
        return None

    def _is_unknown(self, folder: Path) -> bool:
        """attn-qa 0.1 noted no users. A home inside this repository can have had no other."""
        return not usage.users(folder) and not self._home.is_relative_to(self._matrix.root)

    def _free(self, folder: Path, reason: str) -> Verdict:
        stats = (os.lstat(f"{parent}/{name}") for parent, _, files in os.walk(folder) for name in files)
        size = sum(stat.st_size for stat in stats if stat.st_nlink == 1)
        if not self._dry_run:
            shutil.rmtree(folder)
        return Verdict(folder, True, reason, size)


def _environments(path: Path) -> list[Environment] | None:
    """At each variant. None if the matrix is there and cannot be read."""
    try:
        path.stat()
        return [environment_of(matrix, name) for matrix, name in each_variant(load(path))]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (MatrixError, OSError):
        return None


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("*") if path.is_dir() and not path.is_symlink())
