"""Reading an environment's lock, and knowing offline whether it still matches what was asked for."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs import settings
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text, text_hash
from attn_qa.envs.inputs import Inputs, read_inputs
from attn_qa.envs.installer import Installer
from attn_qa.envs.interpreter import markers_for
from attn_qa.envs.lockfile import Lock, parse_lock
from attn_qa.envs.pyproject import read_pyproject, read_toml
from attn_qa.envs.variants import environment_of
from attn_qa.matrix import Environment, Matrix

OLDEST_PYTHON = "3.11"
NEWEST_PYTHON = "3.13"


def installer_for(matrix: Matrix, name: str, index_options: Iterable[str] = ()) -> Installer:
    home = settings.home(matrix)
    label = matrix.environments[name].label if name in matrix.environments else name
    log = home / "logs" / f"{label}.log"
    return Installer(matrix.root.absolute(), home, log, settings.wheelhouse(), tuple(index_options))


def lock_path(matrix: Matrix, name: str) -> Path:
    environment = environment_of(matrix, name)
    return matrix.root / (environment.uv_lock or f"envs/{environment.label}.txt")


def environment_inputs(matrix: Matrix, name: str) -> Inputs:
    """envs/NAME.in, with the dependencies that the matrix gives for its external packages."""
    environment = environment_of(matrix, name)
    inputs = read_inputs(matrix.root.absolute() / "envs" / f"{name}.in")
    for external in environment.external:
        inputs.requirements += map(Requirement, external.requires)
    for requirement in (*inputs.requirements, *inputs.constraints):
        if requirement.url and requirement.name in environment.varied:
            raise BrokenEnvironment(
                f"Environment {name} varies {requirement.name}, which envs/{name}.in takes from "
                f"{requirement.url}. Remove one of the two."
            )
    inputs.requirements = list(map(environment.at_variant, inputs.requirements))
    inputs.constraints = [item for item in inputs.constraints if item.name not in environment.varied]
    # A constraint reaches an indirect dependency too, and does not bring in a misspelt name.
    inputs.constraints += (Requirement(f"{axis}=={version}") for axis, version in environment.varied.items())
    return inputs


def declared_requirements(matrix: Matrix, name: str) -> list[Requirement]:
    """What the pyproject.toml beside an environment's uv.lock asks for, with the chosen extras."""
    project = read_pyproject(lock_path(matrix, name).parent)
    extras = [project.extras.get(canonicalize_name(extra), ()) for extra in matrix.environments[name].extras]
    own = canonicalize_name(project.name or "")
    return [
        item
        for group in (project.dependencies, *extras)
        for item in group
        if canonicalize_name(item.name) != own
    ]


def input_lines(environment: Environment, inputs: Inputs) -> tuple[str, ...]:
    """All that decides what a lock holds."""
    return (
        *inputs.lines(),
        *sorted(f"exclude {name}" for name in environment.exclude),
        *sorted(f"override {Requirement(text)}" for text in environment.overrides),
        *sorted(f"external {external.name}=={external.version}" for external in environment.external),
        *([f"python {environment.python}"] if environment.python else []),
    )


def left_out(environment: Environment) -> set[str]:
    return {*environment.exclude, *(external.name for external in environment.external)}


def stored_lock(matrix: Matrix, name: str) -> Lock:
    """The lock as it stands, current or not."""
    path = lock_path(matrix, name)
    if not path.exists():
        command = "uv lock" if matrix.environments[name].uv_lock else "attn-qa lock"
        raise BrokenEnvironment(f"Environment {name} has no lock: {path} is missing. Run `{command}`.")
    if matrix.environments[name].uv_lock:
        return _export(matrix, name)
    lock = parse_lock(read_text(path), str(path), matrix.root)
    if unhashed := [pin.requirement for pin in lock.pins if pin.version and not pin.hashes]:
        raise BrokenEnvironment(f"{path} holds `{unhashed[0]}` with no hash. Run `attn-qa lock`.")
    return lock


def current_lock(matrix: Matrix, name: str) -> Lock:
    """The lock, or an error that says how it has fallen behind."""
    environment, lock, path = environment_of(matrix, name), stored_lock(matrix, name), lock_path(matrix, name)
    if environment.uv_lock:
        wanted = declared_requirements(matrix, name)
        source, command, changes = "pyproject.toml", "uv lock", list(_unmet(environment, lock, wanted))
    else:
        inputs = environment_inputs(matrix, name)
        lock = replace(lock, index_options=tuple(inputs.index_options))
        source, command = f"envs/{name}.in", "attn-qa lock"
        changes = list(_unmet(environment, lock, inputs.requirements))
        if lock.inputs is not None and not changes:
            lines = input_lines(environment, inputs)
            changes += [f"`{line}` is new" for line in lines if line not in lock.inputs]
            changes += [f"`{line}` is gone" for line in lock.inputs if line not in lines]
    if changes:
        shown = os.path.relpath(path, matrix.root)
        raise BrokenEnvironment(
            f"{shown} is stale, older than {source}: {'; '.join(changes)}. Run `{command}`."
        )
    return lock


def lock_hash(matrix: Matrix, name: str) -> str:
    """Names the lock in results. Line endings and a byte order mark do not change it."""
    environment = environment_of(matrix, name)
    if environment.uv_lock:  # Not its export, whose wording may change with uv.
        return text_hash("\n".join([read_text(lock_path(matrix, name)), *sorted(environment.extras)]))
    return stored_lock(matrix, name).hash


def pinned_versions(matrix: Matrix, name: str) -> dict[str, str]:
    """The same on any machine: for Linux on x86-64, under the environment's Python or else the newest."""
    environment = environment_of(matrix, name)
    pins = stored_lock(matrix, name).select(_reference_markers(environment))
    versions = {pin.name: pin.label for pin in pins.values()}
    return versions | {external.name: external.version for external in environment.external}


def _reference_markers(environment: Environment) -> dict[str, str]:
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    return markers_for(environment.python or NEWEST_PYTHON) | linux | {"platform_machine": "x86_64"}


def _unmet(environment: Environment, lock: Lock, requirements: Iterable[Requirement]) -> Iterator[str]:
    markers = _reference_markers(environment)
    pins = lock.select(markers)
    waived = left_out(environment) | {
        canonicalize_name(Requirement(text).name) for text in environment.overrides
    }
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name in waived or (requirement.marker and not requirement.marker.evaluate(markers)):
            continue
        if name not in pins:
            yield f"{requirement} is asked for and not locked"
        elif (version := pins[name].version) and not requirement.specifier.contains(
            version, prereleases=True
        ):
            yield f"{requirement} is asked for, and {version} is locked"


def _export(matrix: Matrix, name: str) -> Lock:
    """The pins of a project's own uv.lock, which is only read."""
    environment, path = environment_of(matrix, name), lock_path(matrix, name).absolute()
    if path.name != "uv.lock":
        raise BrokenEnvironment(f"Environment {name}: uv_lock is {path}; expected a file named uv.lock.")
    installer = replace(installer_for(matrix, name), root=path.parent)
    with installer.scratch() as scratch:
        installer.uv(
            *("export", "--quiet", "--frozen", "--offline", "--no-emit-project", "--format=requirements-txt"),
            *(f"--extra={extra}" for extra in environment.extras),
            *(f"--prune={package}" for package in sorted(left_out(environment))),
            f"--output-file={scratch / 'export.txt'}",
            title=f"Reading {path}",
            variables={"UV_NO_CONFIG": "0"},  # The project's own settings name its default groups.
        )
        text = read_text(scratch / "export.txt")
    lock = parse_lock(text, str(path), path.parent)
    folder = os.path.relpath(path.parent, matrix.root)
    pins = tuple(
        replace(pin, requirement=pin.requirement.replace(".", f"./{folder}/.", 1))
        if pin.requirement.removeprefix("-e ").startswith(".")
        else pin
        for pin in lock.pins
    )
    return Lock(pins, index_options=tuple(_registries(path)))


def _registries(path: Path) -> Iterator[str]:
    """A uv.lock may take torch from PyTorch's index, and the export forgets that."""
    sources = (package.get("source", {}).get("registry") for package in read_toml(path).get("package", ()))
    for registry in sorted(set(filter(None, sources))):
        if "://" not in registry:
            yield f"--find-links={path.parent / registry}"
        elif not registry.startswith("https://pypi."):  # uv's default, for which a mirror may stand in.
            yield f"--index={registry}"
