"""The files that a suite's commands may run or read, directly or through shell scripts."""

import functools
import itertools
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from attn_qa import files
from attn_qa.matrix import Matrix, Step, Suite
from attn_qa.matrix.ownership import files_in

_SCRIPTS = (".sh", ".bash", ".mk")
_PAGES = (".md", ".rst")


class NamedFiles:
    """A command may change its folder first, so a file is told by its name alone."""

    def __init__(self, matrix: Matrix, suite: Suite) -> None:
        self._root = matrix.root
        texts = [text for step in steps_of(suite) for text in (*(step.command or ()), *step.args)]
        for name in suite.architectures:
            texts += matrix.architectures[name].setup + matrix.architectures[name].launcher
        self._words = _words(texts)
        # As they are written, with folders too.
        self.places = {
            path
            for path in map(PurePosixPath, [*texts, *self._words])
            if path.name and not path.is_absolute()
        }
        self.modules = {word for flag, word in itertools.pairwise(self._words) if flag in ("-m", "-p")}

    def holds(self, path: PurePosixPath) -> bool:
        return path.name in self._names and path.suffix not in _PAGES

    @functools.cached_property
    def _names(self) -> set[str]:
        names: set[str] = set()
        added = _file_names(self._words)
        while added:
            names |= added
            wanted = {name for name in added if name.endswith(_SCRIPTS) or name == "Makefile"}
            scripts = (path for path in files_in(self._root) if path.name in wanted) if wanted else ()
            added = _file_names(_words(map(_text, scripts))) - names
        return names


def steps_of(suite: Suite) -> list[Step]:
    return [step for name in suite.environment for step in suite.steps_in(name)]


def _words(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in re.findall(r"[\w./+-]+", text)]


def _file_names(words: Iterable[str]) -> set[str]:
    return {"Makefile" if word == "make" else PurePosixPath(word).name for word in words}


def _text(script: Path) -> str:
    return files.read(script, "a script").decode(errors="replace") if script.is_file() else ""
