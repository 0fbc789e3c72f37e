"""Reading and hashing files, and writing those that only uv reads."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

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
    """For uv to read. A key whose value is None is left out."""
    files.write(path, "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items()), files.OWN)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml(key)} = {_toml(item)}" for key, item in value.items() if item is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
