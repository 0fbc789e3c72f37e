"""Finding what no matrix uses in ATTN_QA_HOME, which may serve several repositories at once."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from attn_qa import files
from attn_qa.envs import settings
from attn_qa.envs.build import recognising, usage
from attn_qa.envs.build.stamp import discard_stamp, read_stamp
from attn_qa.envs.file_locks import LOCK_FILE, if_free
from attn_qa.envs.variants import each_variant, environment_of
from attn_qa.files import folders
from attn_qa.matrix import Environment, Matrix, MatrixError, load

DAY = 24 * 3600
KernelCache = Callable[[Mapping[str, str]], Path]
"""Where a venv with these versions keeps its compiled kernels."""


@dataclass(frozen=True)
class Decision:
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

    def clean(self) -> Iterator[Decision]:
        home, results = self._home, self._home / "canary" / "results"
        for folder in (*_folders(home / "venvs"), *_folders(home / "canary")):
            if folder != results:
                yield self._venv(folder)
        for suite in _folders(results):
            yield from filter(None, map(self._canary_runs, _folders(suite)))
        for folder in _folders(home / "wheels"):
            ours = folders.is_ours(folder, recognising.built_wheels)
            yield self._locked(folder, ("lock",), self._judge_wheel) if ours else _not_ours(folder)
        for folder in _folders(self._kernel_cache({}).parent):
            if not folders.is_ours(folder, recognising.kernel_cache):
                yield _not_ours(folder)
            elif folder not in self._kept_caches:
                yield self._free(folder, "no venv has the compiler that it is from")
        for folder in _folders(home):
            if folder.name.startswith("scratch-") and time.time() - usage.last_used(folder) > 2 * DAY:
                ours = folders.is_ours(folder)
                yield self._free(folder, "a run that was killed left it") if ours else _not_ours(folder)

    def _venv(self, folder: Path) -> Decision:
        # A copy of one of ours is the user's, and has no such file beside it.
        if not (folders.is_ours(folder, recognising.venv) and usage.beside(folder, "preparing").exists()):
            return _not_ours(folder)
        decision = self._locked(folder, ("preparing", "in-use"), self._judge_venv)
        if not decision.freed and (stamp := read_stamp(folder)):
            self._kept_wheels.update(manifest.sha256[:16] for manifest in stamp.manifests)
            versions = {name: identity.split()[0] for name, identity in stamp.identities.items()}
            self._kept_caches.add(self._kernel_cache(versions))
        return decision

    def _canary_runs(self, folder: Path) -> Decision | None:
        if not folders.is_ours(folder, recognising.canary_runs):
            return _not_ours(folder)
        if not self._is_idle(folder):
            return None
        decision = self._free(folder, self._idle)
        if not any(folder.parent.iterdir()):
            folder.parent.rmdir()
        return decision

    @property
    def _idle(self) -> str:
        return f"unused for {self._days:g} days"

    def _is_idle(self, folder: Path) -> bool:
        return time.time() - usage.last_used(folder) >= self._days * DAY

    def _locked(self, folder: Path, locks: tuple[str, ...], judge: Callable[[Path], Decision]) -> Decision:
        try:
            with contextlib.ExitStack() as stack:
                for purpose in locks:
                    stack.enter_context(if_free(usage.beside(folder, purpose)))
                if (decision := judge(folder)).freed and not self._dry_run:
                    files.delete(usage.beside(folder, "users"), usage.USERS)
                    for purpose in reversed(locks):
                        files.delete(usage.beside(folder, purpose), LOCK_FILE)
                return decision
        except BlockingIOError:
            return Decision(folder, False, "a run is using it")
        except PermissionError:
            return Decision(folder, False, "it is another user's")

    def _judge_venv(self, folder: Path) -> Decision:
        if claim := self._claim(folder, lambda environment: environment.label == folder.name):
            return Decision(folder, False, claim)
        if self._is_unknown(folder) and not self._is_idle(folder):
            return Decision(folder, False, f"another repository may use it; it goes when {self._idle}")
        if not self._dry_run:
            discard_stamp(folder)  # First, so that what an interruption leaves is never taken for a venv.
            files.delete(self._home / "logs" / f"{folder.name}.log", files.LOG)
        return self._free(folder, "no matrix has that environment")

    def _judge_wheel(self, folder: Path) -> Decision:
        """It may have taken hours to build, so any doubt keeps it until it has long been idle."""
        if any(build.name in self._kept_wheels for build in _folders(folder)):
            return Decision(folder, False, "a venv holds it")

        def asks_for_it(environment: Environment) -> bool:
            return any(
                folder.name.startswith(f"{each.name}-{each.version}-") for each in environment.external
            )

        claim = self._claim(folder, asks_for_it)
        if not claim and not self._is_unknown(folder) and all(map(os.path.exists, usage.users(folder))):
            return self._free(folder, "no matrix asks for that version")
        if self._is_idle(folder):
            return self._free(folder, f"no venv holds it, and it is {self._idle}")
        return Decision(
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

    def _free(self, folder: Path, reason: str) -> Decision:
        stats = (os.lstat(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
        size = sum(stat.st_size for stat in stats if stat.st_nlink == 1)
        if not self._dry_run:
            folders.remove(folder)
        return Decision(folder, True, reason, size)


def _not_ours(folder: Path) -> Decision:
    return Decision(folder, False, "nothing shows that attn-qa made it")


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
