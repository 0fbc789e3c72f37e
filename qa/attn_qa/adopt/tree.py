"""A repository's own files, and the care that reading them takes."""

import configparser
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from attn_qa.errors import QaError

_NOT_OWN = {"build", "dist", "node_modules", "third_party", "3rdparty", "wheelhouse", "__pycache__"}
_MARKS_OF_ANOTHER_TREE = ("pyvenv.cfg", "conda-meta", ".git")


@dataclass(frozen=True)
class Tree:
    root: Path

    @cached_property
    def files(self) -> tuple[PurePosixPath, ...]:
        """Not those in hidden folders, venvs, submodules or build output."""
        found: list[PurePosixPath] = []
        for folder, children, names in os.walk(self.root):
            children[:] = [
                child
                for child in children
                if not child.startswith(".")
                and child not in _NOT_OWN
                and not any(Path(folder, child, mark).exists() for mark in _MARKS_OF_ANOTHER_TREE)
            ]
            paths = (Path(folder, name) for name in names)
            found += (PurePosixPath(path.relative_to(self.root)) for path in paths if path.is_file())
        return tuple(sorted(found))

    def has(self, path: str | PurePosixPath) -> bool:
        return os.path.isfile(self.root / path)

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
