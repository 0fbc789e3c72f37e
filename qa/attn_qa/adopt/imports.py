"""Follow imports from one of a repository's Python files to the others."""

import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import PurePosixPath

from attn_qa.adopt.modules import Module, Need
from attn_qa.adopt.tree import Tree

ANY_NEED: tuple[Need, ...] = ("loading", "calling", "optional")


class ImportGraph:
    def __init__(self, tree: Tree) -> None:
        self.files = [file for file in tree.files if file.suffix == ".py"]
        self._paths = {str(file): file for file in self.files}
        projects = {file.parent for file in tree.files if file.name in ("pyproject.toml", "setup.py")}
        folders = sorted(projects | {PurePosixPath()})
        self._roots = [folder / inner for folder in folders for inner in (".", "src", "python", "lib")]
        self.local_names = {part for file in self.files for part in file.with_suffix("").parts}
        self.module = cache(lambda file: Module(file, tree.text(file)))
        self._targets = cache(self._resolve)

    def has(self, file: PurePosixPath) -> bool:
        return str(file) in self._paths

    def reached(self, starts: Iterable[PurePosixPath], needs: Collection[Need]) -> list[Module]:
        seen = dict.fromkeys(starts)
        waiting = list(seen)
        while waiting:
            for _, need, files in self._targets(waiting.pop()):
                new = [file for file in files if file not in seen] if need in needs else []
                seen |= dict.fromkeys(new)
                waiting += new
        return [self.module(file) for file in seen]

    def outside(self, modules: Iterable[Module], needs: Collection[Need]) -> set[str]:
        """What they import from other packages, the standard library apart."""
        return {
            name
            for module in modules
            for name, need, files in self._targets(module.path)
            if need in needs and not files and name.partition(".")[0] not in sys.stdlib_module_names
        }

    def _resolve(self, file: PurePosixPath) -> list[tuple[str, Need, list[PurePosixPath]]]:
        # A script's own folder is on sys.path, and pytest adds the first above a test that is no package.
        above = [folder for folder in file.parents if str(folder / "__init__.py") not in self._paths]
        bases = [f"{base}/".removeprefix("./") for base in dict.fromkeys([*self._roots, *above])]
        return [
            (name, need, next(filter(None, (list(self._along(base, name)) for base in bases)), []))
            for name, need in self.module(file).imports
        ]

    def _along(self, base: str, name: str) -> Iterator[PurePosixPath]:
        """Importing a.b runs a/__init__.py too."""
        for part in name.split("."):
            yield from filter(None, map(self._paths.get, (f"{base}{part}.py", f"{base}{part}/__init__.py")))
            base += f"{part}/"
