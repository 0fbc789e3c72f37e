"""Installing the repository's own package, without moving anything that is locked."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from attn_qa.envs.buildtools import build_tools
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import file_hash, text_hash
from attn_qa.envs.installed import distributions
from attn_qa.envs.integrity import LARGE_FILE
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.spec import Spec

BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "CMakeLists.txt", "meson.build")
# .so too: an editable build leaves its extensions in the checkout, which CI cleans.
COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hpp", ".cuh", ".inl", ".pyx", ".pxd", ".rs", ".so")
NOT_SOURCES = ("__pycache__", ".egg-info", "node_modules")


def fingerprint(spec: Spec) -> str:
    """Changes when the installed project, or a local package in the lock, no longer matches the checkout."""
    packages = [(folder, spec.pins[name].editable) for name, folder in spec.local_pins.items()]
    if spec.environment.project != "none":
        packages.append((spec.project, spec.environment.project == "editable"))
    found = []
    for folder, editable in packages:
        for path in _sources(spec, folder):
            if not editable or path.endswith((*BUILD_FILES, *COMPILED)):
                with contextlib.suppress(FileNotFoundError):
                    stat = os.stat(path)
                    found.append((path, stat.st_mtime_ns if stat.st_size > LARGE_FILE else file_hash(path)))
    return text_hash(repr(sorted(found)))


def install_folder(spec: Spec, root: Path, *, editable: bool, title: str) -> None:
    project = read_pyproject(root)
    with contextlib.ExitStack() as stack:
        # setuptools would reuse what lies in ./build: deleted modules, and objects made for another torch.
        scratch = stack.enter_context(spec.installer.scratch())
        (scratch / "setup.cfg").write_text(f"[build]\nbuild_base = {str(scratch).replace('%', '%%')}/build\n")
        variables, options = {"DIST_EXTRA_CONFIG": str(scratch / "setup.cfg")}, []
        if project.builds_with_torch:
            variables |= stack.enter_context(build_tools(spec, project.build_requires))
            options.append("--no-build-isolation")
        spec.installer.uv(
            *("pip", "install", f"--python={spec.python}", "--no-deps", "--no-sources", "--reinstall"),
            *(*options, *spec.installer.sources, f"--editable={root}" if editable else str(root)),
            title=f"Installing {title} into {spec.environment.name}",
            variables=variables,
        )


def install(spec: Spec) -> str:
    """Returns the name of the project's distribution."""
    root, mode, name = spec.project, spec.environment.project, spec.environment.name
    if not read_pyproject(root).installable:
        raise BrokenEnvironment(
            f"Environment {name} says `project: {mode}`, but {root} has no pyproject.toml or setup.py that "
            "describes a package. Add one, or say `project: none`."
        )
    install_folder(spec, root, editable=mode == "editable", title="the project")
    own = next(
        distribution
        for distribution in distributions(spec.site_packages)
        if _origin(distribution.metadata.read_text("direct_url.json")) == root.resolve()
    )
    if own.name in spec.pins or any(own.name == external.name for external in spec.environment.external):
        raise BrokenEnvironment(
            f"The project is {own}, and would replace the {own.name} that environment {name} pins. "
            f"List {own.name} under `exclude`, or say `project: none`."
        )
    return own.name


def _origin(direct_url: str | None) -> Path | None:
    return Path(unquote(urlsplit(json.loads(direct_url)["url"]).path)).resolve() if direct_url else None


def _sources(spec: Spec, root: Path) -> Iterator[str]:
    outputs = {
        str(path) for path in (root / "build", root / "dist", spec.installer.home, spec.installer.wheelhouse)
    }
    for folder, children, files in os.walk(root):
        if "pyvenv.cfg" in files or folder in outputs:
            children.clear()
            continue
        children[:] = [
            name for name in children if not name.startswith(".") and not name.endswith(NOT_SOURCES)
        ]
        yield from filter(os.path.isfile, (f"{folder}/{name}" for name in files if not name.startswith(".")))
