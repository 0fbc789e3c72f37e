"""Installing the repository's own package, without moving anything that is locked."""

import contextlib
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa.envs.audit.installed import distributions
from attn_qa.envs.build.buildtools import build_tools, own_build_folder
from attn_qa.envs.build.spec import Spec
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.installed import source_path

PROJECT = "the project"


def fingerprints(spec: Spec) -> dict[str, str]:
    """Of each local package in the lock, and of the project. One changes when a new build could differ."""
    packages = {name: (folder, spec.pins[name].editable) for name, folder in spec.local_pins.items()}
    if spec.environment.project != "none":
        packages[PROJECT] = spec.project, spec.environment.project == "editable"
    checkout, python = spec.checkout(), spec.interpreter.short_version
    return {
        name: f"{folder} {checkout.of_editable(folder, python) if editable else checkout.of_wheel(folder)}"
        for name, (folder, editable) in packages.items()
    }


def install_folder(spec: Spec, root: Path, *, editable: bool, title: str) -> None:
    project = read_pyproject(root)
    with contextlib.ExitStack() as stack:
        variables, options = own_build_folder(stack.enter_context(spec.installer.scratch())), []
        tools = spec.lock.uv_settings.built_in_venv.get(canonicalize_name(project.name or title))
        if project.builds_with_torch or tools is not None:
            variables |= stack.enter_context(build_tools(spec, (*project.build_requires, *(tools or ()))))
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
    install_folder(spec, root, editable=mode == "editable", title=PROJECT)
    installed = distributions(spec.site_packages)
    own = next(each for each in installed if source_path(each.metadata) == root.resolve())
    if own.name in spec.pins or any(own.name == external.name for external in spec.environment.external):
        raise BrokenEnvironment(
            f"The project is {own}, and would replace the {own.name} that environment {name} pins. "
            f"List {own.name} under `exclude`, or say `project: none`."
        )
    return own.name
