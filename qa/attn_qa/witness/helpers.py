"""Let the repository's test helpers win over installed modules of the same name.

The order of sys.path is not enough: an installed `utils` beats a `utils/` with no __init__.py wherever it is.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from .events import SETTINGS

# The top-level names that the CUTLASS DSL exposes before 4.8.
_CONTESTED = {"utils", "common", "runtime", "compiler", "arch", "dsl"}


def _inside(path: str, folder: str) -> bool:
    return os.path.join(os.path.abspath(path), "").startswith(os.path.join(folder, ""))


class _RepositoryFirst:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _CONTESTED:
            return None
        own = [entry for entry in sys.path if _inside(entry, SETTINGS["root"])]
        own = [os.path.abspath(entry) for entry in own if not _inside(entry, sys.prefix)]
        spec = PathFinder.find_spec(name, [*own, *SETTINGS["helper_folders"]])
        if spec and spec.submodule_search_locations:
            # A namespace package would otherwise look through sys.path again.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _RepositoryFirst())
