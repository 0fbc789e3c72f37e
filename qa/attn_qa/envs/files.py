"""Reading and hashing files, and writing those that only uv reads."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import tomlkit

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment


def read_text(path: Path) -> str:
    """The file's text, without the byte order mark and carriage returns that some editors add."""
    try:
        return re.sub(r"\r\n?", "\n", files.read(path, "a lock or a file of settings").decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BrokenEnvironment(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except files.FileError as error:
        raise BrokenEnvironment(f"{error}.") from None
    except OSError as error:
        raise BrokenEnvironment(f"Cannot read {path}: {error.strerror}.") from None


def file_hash(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def write_toml(path: Path, table: Mapping[str, object]) -> None:
    files.write(path, tomlkit.dumps(table), files.OWN)
