"""A repository's own files, and the care that reading them takes."""

import configparser
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from attn_qa.envs.pyproject import read_toml
from attn_qa.errors import QaError


@dataclass(frozen=True)
class Tree:
    root: Path

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self.root / path)

    def has(self, path: str | PurePosixPath) -> bool:
        return os.path.isfile(self.root / path)

    def toml(self, path: str) -> dict[str, Any]:
        return read_toml(self.root / path) if self.has(path) else {}

    def text(self, path: str | PurePosixPath) -> str:
        """Empty if there is no such file. These are only searched, so a stray byte does no harm."""
        return (self.root / path).read_text("utf-8-sig", errors="replace") if self.has(path) else ""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Other tools wrote these, in shapes that nothing has checked."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, configparser.Error) as error:
        raise QaError(f"cannot read {what}: {type(error).__name__}: {error}") from None


def read_ini(tree: Tree, name: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    with reading(name):
        parser.read_string(tree.text(name), name)
    return {section: dict(parser[section]) for section in parser.sections()}
