"""Building against the venv's own torch, with the build's tools kept out of the venv."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa import files
from attn_qa.envs.audit.installed import by_name
from attn_qa.envs.build.spec import Spec

SDIST_BUILD_REQUIRES = ("setuptools", "wheel", "ninja", "packaging", "psutil")


@contextlib.contextmanager
def build_tools(spec: Spec, requirements: Iterable[Requirement]) -> Iterator[dict[str, str]]:
    """Install beside the venv what it lacks of `requirements`, and yield the variables that expose it."""
    installed = by_name(spec.site_packages)
    missing = {}
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if requirement.marker and not requirement.marker.evaluate(spec.interpreter.markers):
            continue
        held = name in installed and requirement.specifier.contains(installed[name].version, prereleases=True)
        # A second torch is never fetched: what is built against one does not load in another.
        if not held and not (name == "torch" and name in installed):
            missing[str(requirement)] = name
    with spec.installer.scratch() as scratch:
        tools = scratch / "tools"
        if missing:
            files.write(scratch / "held.txt", "\n".join(installed.keys() - missing.values()), files.OWN)
            spec.installer.uv(
                *("pip", "install", f"--python={spec.python}", f"--target={tools}", *spec.installer.sources),
                *(f"--excludes={scratch / 'held.txt'}", *missing),
                title="Installing build tools",
            )
        path = os.pathsep.join([str(tools / "bin"), str(spec.python.parent), *os.get_exec_path()])
        yield {"PYTHONPATH": str(tools), "PATH": path}


def own_build_folder(scratch: Path) -> dict[str, str]:
    """setuptools would reuse what lies in ./build: deleted modules, and objects made for another torch."""
    files.write(
        scratch / "setup.cfg", f"[build]\nbuild_base = {str(scratch).replace('%', '%%')}/build\n", files.OWN
    )
    return {"DIST_EXTRA_CONFIG": str(scratch / "setup.cfg")}
