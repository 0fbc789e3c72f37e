"""Whether the project itself can be installed, and how to keep it so once envs/ lies beside it."""

import fnmatch
import re
from dataclasses import dataclass

from attn_qa.adopt.declared import Declared
from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.setup_script import SetupScript
from attn_qa.adopt.tree import Tree, read_ini
from attn_qa.errors import QaError

# The top-level names that setuptools' automatic discovery passes over, from its guide to package discovery.
_NO_PACKAGE = """ci bin debian doc docs documentation manpages news newsfragments changelog test tests
    unit_test unit_tests example examples scripts tools util utils python build dist venv env requirements
    tasks fabfile site_scons benchmark benchmarks exercise exercises htmlcov _*"""
_NO_MODULE = """setup conftest test tests example examples build toxfile noxfile pavement dodo tasks fabfile
    [Ss][Cc]onstruct conanfile manage benchmark benchmarks exercise exercises _*"""


@dataclass(frozen=True)
class Building:
    installed: bool
    compiles_cuda: bool = False
    setup_cfg: str = ""  # What setup.cfg must gain.


def read_building(tree: Tree, declared: Declared, script: SetupScript, notes: Notes) -> Building:
    document, tools = declared.document, declared.document.get("tool", {})
    has_backend = "build-system" in document or tree.has("setup.py")
    backend = document.get("build-system", {}).get("build-backend", "setuptools")
    obstacle = setup_cfg = ""
    if not has_backend and "project" not in document:
        obstacle = "it describes no package"
    elif backend.startswith("setuptools") and _discovers_automatically(tree, declared, script):
        packages, modules = _top_level(tree)
        if len(packages or modules) > 1:
            obstacle = f"setuptools would refuse its several top-level names ({listed(packages or modules)})"
        elif "envs" not in packages:
            setup_cfg = _naming(packages, modules)
    elif backend.startswith("hatchling") and "build" not in tools.get("hatch", {}):
        module = declared.name.replace("-", "_")
        if not any(
            file.with_suffix("").parts[at : at + 1] == (module,) for file in tree.files for at in (0, 1)
        ):
            obstacle = f"hatchling would find no package named {module}"
    if declared.uv.get("package") is False or tools.get("poetry", {}).get("package-mode") is False:
        obstacle = "pyproject.toml says that it is no package"
    elif tree.has("uv.lock") and re.search(r'source = \{ virtual = "\." \}', tree.text("uv.lock")):
        obstacle = "uv does not build it"
    if setup_cfg and read_ini(tree, "setup.cfg").keys() & {"options", "options.packages.find"}:
        raise QaError(
            f"setuptools would take envs/ for a package of yours. Add this to setup.cfg first:\n{setup_cfg}"
        )
    if obstacle:
        notes.decided.append(
            f"The project is not installed, as {obstacle}. The tests import it from the checkout."
        )
        return Building(False, setup_cfg=setup_cfg)
    extends = "ext_modules" in script.arguments or backend.startswith(("scikit_build", "mesonpy"))
    compiles = extends and any(file.suffix == ".cu" for file in tree.files)
    if compiles:
        notes.decided.append(
            "No suite is for a CPU, as the project compiles CUDA. Its runners need the CUDA toolkit."
        )
    return Building(True, compiles, setup_cfg)


def _discovers_automatically(tree: Tree, declared: Declared, script: SetupScript) -> bool:
    """In a flat layout. With src/, it looks nowhere else."""
    table = declared.document.get("tool", {}).get("setuptools", {})
    keys = {
        key.replace("-", "_")
        for key in (*table, *script.arguments, *read_ini(tree, "setup.cfg").get("options", ()))
    }
    understood = script.arguments or not tree.has("setup.py")
    explicit = keys & {"packages", "py_modules", "package_dir", "ext_modules"}
    return bool(understood) and not explicit and not (tree.root / "src").is_dir()


def _top_level(tree: Tree) -> tuple[list[str], list[str]]:
    def kept(names: set[str], passed_over: str) -> list[str]:
        unwanted = {name for pattern in passed_over.split() for name in fnmatch.filter(names, pattern)}
        return sorted(name for name in names - unwanted if name.isidentifier())

    folders = {path.name for path in tree.root.iterdir() if path.is_dir()}
    return kept(folders, _NO_PACKAGE), kept({path.stem for path in tree.root.glob("*.py")}, _NO_MODULE)


def _naming(packages: list[str], modules: list[str]) -> str:
    if not packages:
        return f"[options]\npy_modules = {modules[0]}\n" if modules else ""
    (name,) = packages
    return f"[options]\npackages = find_namespace:\n\n[options.packages.find]\ninclude = {name}, {name}.*\n"
