"""How attn-qa writes, deletes and reads a file. docs/reference/safety.md says what users can count on."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from attn_qa import masking
from attn_qa.errors import QaError
from attn_qa.files.kinds import (
    JUNIT,
    LIMIT,
    LOG,
    LOG_HEADER,
    MATRIX,
    MB,
    OWN,
    RECORDING,
    REPORT,
    RESULT,
    Kind,
    holding,
    json_with,
)

__all__ = [
    "JUNIT",
    "LIMIT",
    "LOG",
    "MATRIX",
    "MB",
    "OWN",
    "RECORDING",
    "REPORT",
    "RESULT",
    "FileError",
    "Kind",
    "Log",
    "check_writable",
    "delete",
    "holding",
    "is_kind",
    "is_stream",
    "json_with",
    "read",
    "write",
]

_MOST_LINKS = 40  # As Linux has it.


class FileError(QaError, OSError):
    """A file was refused, or could not be written. It is as it was."""


def write(
    path: Path, content: str | bytes | BaseModel | Path, kind: Kind, *, mode: int | None = None
) -> None:
    """Write all of `content` or nothing, and never over a file of another kind.

    A record is masked, and written as JSON. A Path is copied. `mode` defaults to the old file's.
    """
    with _explained(path), _source(path, content, kind) as source:
        if is_stream(path):
            _write_to_stream(path, source)
            return
        target = _replaceable(path, kind)
        with _draft(target, mode) as draft:
            shutil.copyfileobj(source, draft)


def check_writable(path: Path, kind: Kind) -> None:
    """Fail now, before long work, where `write` would. A file that is there stays."""
    with _explained(path):
        if not is_stream(path):
            with _draft(_replaceable(path, kind), None, keep=False) as draft:
                draft.write(b"\n")


def delete(path: Path, kind: Kind) -> None:
    """Delete the file if it is of `kind`, or empty. A link stays, and what it leads to goes."""
    if is_kind(path, kind):
        Path(os.path.realpath(path)).unlink(missing_ok=True)


def is_kind(path: Path, kind: Kind) -> bool:
    """Whether a regular file is there that is of `kind`, or empty."""
    return os.path.isfile(path) and not is_stream(path) and not _is_other(path, kind)


def is_stream(path: Path) -> bool:
    """Whether it is a device, a FIFO or an open descriptor. /dev/stdout is one even if it leads to a file."""
    return _descriptor(path) is not None or path.is_char_device() or path.is_fifo()


def read(path: Path, what: Kind | str) -> bytes:
    """The file's content, unless it is past its kind's limit. A mere name, such as "a lock", has LIMIT."""
    kind = what if isinstance(what, Kind) else replace(OWN, name=what)
    limit = kind.limit or LIMIT
    with open(path, "rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise FileError(kind.too_large(path))
    return content


class Log:
    """A file that grows as a command runs, so that a run which is killed still leaves it. It is masked."""

    def __init__(self, path: Path) -> None:
        self._path, self._stream = path, masking.Stream()

    def add(self, chunk: bytes, *, last: bool = False) -> None:
        if text := self._stream.add(chunk, last=last):
            with _explained(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with open(self._path, "ab") as file:
                    is_new = file.seekable() and not file.tell()
                    file.write(LOG_HEADER * is_new + text.encode())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileError, BrokenPipeError):
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _source(path: Path, content: str | bytes | BaseModel | Path, kind: Kind) -> IO[bytes]:
    if isinstance(content, Path):
        try:
            return open(content, "rb")
        except OSError as error:
            raise FileError(f"cannot read {content}: {error.strerror}") from error
    if isinstance(content, BaseModel):
        content = masking.mask_record(content).model_dump_json(indent=1) + "\n"
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    data = kind.mask(data) if kind.mask else data
    if kind.limit and len(data) > kind.limit:
        raise FileError(kind.too_large(f"cannot write {path}"))
    return io.BytesIO(data)


def _is_other(path: Path, kind: Kind) -> bool:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return True
        with open(path, "rb") as file:
            content = file.read(LIMIT)
    except FileNotFoundError:
        return False
    return bool(content) and not kind.recognises(content)


def _replaceable(path: Path, kind: Kind) -> Path:
    """The file that `path` leads to, in a folder that now exists."""
    target = Path(os.path.realpath(path))
    if _is_other(target, kind):
        found = "is a folder" if target.is_dir() else f"is not {kind.name}, and would be lost"
        raise FileError(f"{path} {found}; expected a new file, or {kind.name} to replace")
    if target.exists() and not os.access(target, os.W_OK):  # Renaming over it would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextlib.contextmanager
def _draft(target: Path, mode: int | None, *, keep: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `target` once the block has ended well."""
    name = target.with_name(f".attn-qa-{secrets.token_hex(8)}.draft")
    try:
        with open(_open_draft(name), "wb") as file:
            _inherit(file.fileno(), target, mode)
            yield file
            file.flush()
            if not keep:
                return
            if target.exists():
                os.fsync(file.fileno())  # Some file systems tell only now that they are full.
            if not name.exists():
                # Python follows the link in /proc only if it is given a folder, which is otherwise unused.
                os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
        name.replace(target)
    finally:
        with contextlib.suppress(OSError):
            name.unlink()


def _open_draft(name: Path) -> int:
    """With no name yet, so that even SIGKILL leaves nothing. NFS and macOS have no such files."""
    with contextlib.suppress(OSError, AttributeError):
        return os.open(name.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)


def _inherit(draft: int, target: Path, mode: int | None) -> None:
    # Only root can give a file away, and some file systems have no modes.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        old = target.stat()
        os.fchmod(draft, stat.S_IMODE(old.st_mode))
        os.fchown(draft, old.st_uid, old.st_gid)
    if mode is not None:
        os.fchmod(draft, mode)


def _descriptor(path: Path) -> int | None:
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(path.parent)
        if path.name.isdecimal() and re.fullmatch(rf"/dev/fd|/proc/{os.getpid()}(/task/\d+)?/fd", folder):
            return int(path.name)
        if not path.is_symlink():
            break
        path = folder / path.readlink()
    return None


def _write_to_stream(path: Path, source: IO[bytes]) -> None:
    """A descriptor is not opened again, which would empty the file that the shell has sent it to."""
    sys.stdout.flush()
    descriptor = _descriptor(path)
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        shutil.copyfileobj(source, stream)
