"""Whether the project itself can be installed, and how to keep it so once envs/ lies beside it."""

import fnmatch
import re
from pathlib import Path
from typing import Any

from attn_qa import files
from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.setup_script import read_setup_script
from attn_qa.adopt.tree import Tree, read_ini, reading
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.errors import QaError

NAMED = files.Kind("a file that its name tells", lambda content: True)  # envs/NAME.in or setup.cfg, say.
# The top-level names that setuptools' automatic discovery passes over, from its guide to package discovery.
_NO_PACKAGE = """ci bin debian doc docs documentation manpages news newsfragments changelog test tests
    unit_test unit_tests example examples scripts tools util utils python build dist venv env requirements
    tasks fabfile site_scons benchmark benchmarks exercise exercises htmlcov _*"""
_NO_MODULE = """setup conftest test tests example examples build toxfile noxfile pavement dodo tasks fabfile
    [Ss][Cc]onstruct conanfile manage benchmark benchmarks exercise exercises _*"""


def why_not_installable(tree: Tree) -> str | None:
    project, document = read_pyproject(tree.root), tree.toml("pyproject.toml")
    tools, module = document.get("tool", {}), re.sub(r"[-.]", "_", project.name or "")
    if not project.installable:
        return "it describes no package"
    if tools.get("uv", {}).get("package") is False or tools.get("poetry", {}).get("package-mode") is False:
        return "pyproject.toml says that it is no package"
    if 'source = { virtual = "." }' in tree.text("uv.lock"):
        return "uv does not build it"
    if len(names := max(_discovered(tree), key=bool)) > 1:
        return f"setuptools would refuse its several top-level names ({listed(names)})"
    if _backend(document).startswith("hatchling") and "build" not in tools.get("hatch", {}):
        found = (path.stem.lower() for place in ("*", "*/*") for path in tree.root.glob(place))
        if module.lower() not in found:
            return f"hatchling would find no package named {module}"
    return None


def setup_cfg(tree: Tree) -> str:
    """What that file must gain, or setuptools would take envs/ for a package."""
    packages, modules = _discovered(tree)
    text = _naming(packages, modules) if len(packages or modules) == 1 and "envs" not in packages else ""
    if text and read_ini(tree, "setup.cfg").keys() & {"options", "options.packages.find"}:
        raise QaError(
            f"setuptools would take envs/ for a package of yours. Add this to setup.cfg first:\n{text}"
        )
    return text


def add_to_setup_cfg(root: Path, text: str, notes: Notes) -> None:
    if text:
        path = root / "setup.cfg"
        earlier = files.read(path, path.name) if path.exists() else b""
        files.write(path, earlier + b"\n" * bool(earlier) + text.encode(), NAMED)
        notes.decided.append("setup.cfg now names your code, or setuptools would take envs/ for a package.")


def _backend(document: dict[str, Any]) -> str:
    return str(document.get("build-system", {}).get("build-backend", "setuptools"))


def _discovered(tree: Tree) -> tuple[list[str], list[str]]:
    """The packages and modules that setuptools finds by itself, in a flat layout."""
    document, arguments = tree.toml("pyproject.toml"), read_setup_script(tree)
    if not read_pyproject(tree.root).installable or not _backend(document).startswith("setuptools"):
        return [], []
    with reading("the table of setuptools"):
        keys = [*document.get("tool", {}).get("setuptools", {}), *arguments]
    keys += read_ini(tree, "setup.cfg").get("options", ())
    explicit = {key.replace("-", "_") for key in keys} & {
        "packages",
        "py_modules",
        "package_dir",
        "ext_modules",
    }
    understood = arguments or not tree.has("setup.py")
    return _top_level(tree) if understood and not explicit and not tree.is_folder("src") else ([], [])


def _top_level(tree: Tree) -> tuple[list[str], list[str]]:
    def kept(names: set[str], passed_over: str) -> list[str]:
        unwanted = {name for pattern in passed_over.split() for name in fnmatch.filter(names, pattern)}
        return sorted(name for name in names - unwanted if name.isidentifier())

    folders = {path.name for path in tree.root.iterdir() if path.is_dir()}
    return kept(folders, _NO_PACKAGE), kept({path.stem for path in tree.root.glob("*.py")}, _NO_MODULE)


def _naming(packages: list[str], modules: list[str]) -> str:
    if not packages:
        return f"[options]\npy_modules = {modules[0]}\n"
    (name,) = packages
    return f"[options]\npackages = find_namespace:\n\n[options.packages.find]\ninclude = {name}, {name}.*\n"
