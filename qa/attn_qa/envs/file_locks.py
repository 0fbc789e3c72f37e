"""File locks that the kernel gives back when their holder dies."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from attn_qa.process import say


def exclusively(path: Path, others: str) -> contextlib.AbstractContextManager[None]:
    return _locked(path, fcntl.LOCK_EX, others)


def shared(path: Path, others: str) -> contextlib.AbstractContextManager[None]:
    return _locked(path, fcntl.LOCK_SH, others)


@contextlib.contextmanager
def _locked(path: Path, mode: int, others: str) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for {others}.")
            fcntl.flock(file, mode)
        yield
