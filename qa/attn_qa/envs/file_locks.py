"""File locks that the kernel gives back when their holder dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.process import say

LOCK_FILE = files.Kind("a file that runs take turns by", lambda content: False)  # It is always empty.


def exclusively(path: Path, others: str) -> contextlib.AbstractContextManager[None]:
    return _locked(path, fcntl.LOCK_EX, others)


def shared(path: Path, others: str) -> contextlib.AbstractContextManager[None]:
    return _locked(path, fcntl.LOCK_SH, others)


def if_free(path: Path) -> contextlib.AbstractContextManager[None]:
    """Exclusively, or BlockingIOError. Its holder may delete the file."""
    return _locked(path, fcntl.LOCK_EX, None)


@contextlib.contextmanager
def _locked(path: Path, mode: int, others: str | None) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+") as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if others is None:
                    raise
                say(f"Waiting for {others}.")
                fcntl.flock(file, mode)
            if os.fstat(file.fileno()).st_nlink:  # Or it was deleted meanwhile, and keeps nobody out.
                yield
                return
