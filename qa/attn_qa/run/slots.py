"""Where a run of a job leaves its files. Runs of one job at the same time each get their own."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.envs import file_locks
from attn_qa.model.job import JobKey
from attn_qa.model.result import Result
from attn_qa.results import UnreadableResult, read_result, result_path

_KINDS = {".json": files.RESULT, ".xml": files.JUNIT, ".log": files.LOG}


@contextlib.contextmanager
def claim(folder: Path, key: JobKey) -> Iterator[Path]:
    """The path for this run's result. Earlier results go, unless another run is under way beside them."""
    usual = result_path(folder, key)
    with contextlib.ExitStack() as stack:
        path = usual
        if _hold(stack, usual) and not any(map(_is_held, _further(usual))):
            for earlier in (usual, *_further(usual)):
                _delete(earlier)
        else:
            stack.close()
            names = (usual.with_suffix(f".run{number}.json") for number in itertools.count(2))
            path = next(each for each in names if not _is_used(each) and _hold(stack, each))
        for suffix, kind in _KINDS.items():
            files.check_writable(path.with_suffix(suffix), kind)
        yield path


def discard(folder: Path, key: JobKey) -> None:
    if folder.is_dir():
        with claim(folder, key):
            pass


def results_beside(path: Path, key: JobKey) -> Iterator[tuple[Path, Result]]:
    """Those of the job's other runs."""
    usual = result_path(path.parent, key)
    for other in {usual, *_further(usual)} - {path}:
        with contextlib.suppress(UnreadableResult):  # That run has not ended yet.
            yield other, read_result(other)


def _further(usual: Path) -> set[Path]:
    found = usual.parent.glob(f"*{usual.stem}.run[0-9]*.*")
    stems = (each.stem.removeprefix(".") for each in found)
    return {usual.with_name(f"{stem}.json") for stem in stems if stem.startswith(usual.stem)}


def _lock_path(path: Path) -> Path:
    return path.with_name(f".{path.stem}.lock")


def _is_used(path: Path) -> bool:
    return path.exists() or path.with_suffix(".log").exists()


def _hold(stack: contextlib.ExitStack, path: Path) -> bool:
    """Until `stack` closes. False if another run holds it."""
    try:
        stack.enter_context(file_locks.if_free(_lock_path(path)))
    except BlockingIOError:
        return False
    stack.callback(_lock_path(path).unlink)
    return True


def _is_held(path: Path) -> bool:
    with contextlib.ExitStack() as stack:
        return not _hold(stack, path)


def _delete(path: Path) -> None:
    """The default folder is attn-qa's own, and so is what lies beside a result."""
    ours = path.parent.match(".nox/results") or files.is_kind(path, files.RESULT)
    for suffix, kind in _KINDS.items():
        files.delete(path.with_suffix(suffix), files.OWN if ours else kind)
