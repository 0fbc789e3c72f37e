"""Reading an environment's lock, and knowing offline whether it still matches what was asked for."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from attn_qa import repository
from attn_qa.envs import settings
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import file_hash, read_text, text_hash
from attn_qa.envs.installer import Installer
from attn_qa.envs.lock import external_pins, sources
from attn_qa.envs.lock.inputs import Inputs, read_inputs
from attn_qa.envs.lock.lockfile import Lock, local_path, parse_lock
from attn_qa.envs.lock.uv_lock import UvLock, with_additions
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.uv_settings import UvSettings, read_uv_settings
from attn_qa.envs.variants import environment_of
from attn_qa.installed import markers_for
from attn_qa.matrix import Environment, Matrix

OLDEST_PYTHON = "3.11"
NEWEST_PYTHON = "3.13"
NO_LOCK = "existing"  # In place of a hash.
BESIDE_UV_LOCK = "beside a uv.lock"


def installer_for(matrix: Matrix, name: str, asked: Inputs | Lock | None = None) -> Installer:
    """With the indexes and the uv settings of `asked`."""
    home, asked = settings.home(matrix), asked or Inputs()
    label = matrix.environments[name].label if name in matrix.environments else name
    log, options = home / "logs" / f"{label}.log", tuple(asked.index_options)
    return Installer(matrix.root.absolute(), home, log, settings.wheelhouse(), options, asked.uv_settings)


def lock_path(matrix: Matrix, name: str) -> Path:
    uv_lock = matrix.environments[name].uv_lock
    return matrix.root / uv_lock if uv_lock else own_lock_path(matrix, name)


def own_lock_path(matrix: Matrix, name: str) -> Path:
    """The file that `attn-qa lock` writes. Beside a uv.lock, it holds only what the matrix adds."""
    return matrix.root / "envs" / f"{environment_of(matrix, name).label}.txt"


def adds_to_uv_lock(environment: Environment) -> bool:
    return bool(environment.uv_lock and (environment.add or environment.external))


def has_own_lock(environment: Environment) -> bool:
    return not environment.existing and (not environment.uv_lock or adds_to_uv_lock(environment))


def environment_inputs(matrix: Matrix, name: str) -> Inputs:
    """envs/NAME.in or else `add`, what its external packages require, and the project's uv settings."""
    environment, root = environment_of(matrix, name), matrix.root.absolute()
    inputs = Inputs() if environment.uv_lock else read_inputs(root / "envs" / f"{name}.in")
    inputs.requirements += map(Requirement, environment.add)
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
    _require_one_source(environment, inputs)
    if not inputs.no_config:
        found = _uv_settings(matrix, environment)
        needs = read_pyproject(root / environment.project_path).dependencies if found.sources else ()
        base = {canonicalize_name(requirement.name) for requirement in needs}
        inputs.uv_settings = sources.settings_for(environment, inputs, found, root, base)
    return inputs


def uv_lock_of(matrix: Matrix, name: str) -> UvLock:
    environment, path = environment_of(matrix, name), lock_path(matrix, name)
    if not path.exists():
        raise BrokenEnvironment(f"Environment {name} has no lock: {path} is missing. Run `uv lock`.")
    return UvLock(environment, matrix.root.absolute(), _uv_settings(matrix, environment))


def exported_lock(matrix: Matrix, name: str) -> Lock:
    return uv_lock_of(matrix, name).export(installer_for(matrix, name))


def input_lines(environment: Environment, inputs: Inputs) -> tuple[str, ...]:
    """With `later_input_lines`, all that decides what a lock holds."""
    return (
        *([BESIDE_UV_LOCK] if environment.uv_lock else []),
        *inputs.lines(),
        *sorted(f"exclude {name}" for name in environment.exclude),
        *sorted(f"override {Requirement(text)}" for text in environment.overrides),
        *sorted(f"external {external.name}=={external.version}" for external in environment.external),
        *sorted(str(external_pins.source_line(each)) for each in environment.external if each.wheel),
        *([f"python {environment.python}"] if environment.python else []),
    )


def later_input_lines(environment: Environment, inputs: Inputs, lock: Lock) -> tuple[str, ...]:
    """Those that attn-qa 0.1 did not record. A lock that has none of them is not stale for that."""
    sdists = (external_pins.source_line(external) for external in environment.external if external.sdist)
    uv = () if environment.uv_lock else sources.input_lines(inputs.uv_settings, lock)
    return (*sorted(filter(None, sdists)), *uv)


def left_out(environment: Environment) -> set[str]:
    return {*environment.exclude, *(external.name for external in environment.external)}


def own_lock(matrix: Matrix, name: str) -> Lock:
    path = own_lock_path(matrix, name)
    if not path.exists():
        raise BrokenEnvironment(f"Environment {name} has no lock: {path} is missing. Run `attn-qa lock`.")
    lock = parse_lock(read_text(path), str(path), matrix.root)
    if unhashed := [pin.requirement for pin in lock.pins if pin.version and not pin.hashes]:
        raise BrokenEnvironment(f"{path} holds `{unhashed[0]}` with no hash. Run `attn-qa lock`.")
    return lock


def stored_lock(matrix: Matrix, name: str) -> Lock:
    """The lock as it stands, current or not."""
    if matrix.environments[name].existing:
        raise BrokenEnvironment(
            f"Environment {name} is `existing`, and so has no lock. `attn-qa lock --from RUN.json` makes one."
        )
    if not matrix.environments[name].uv_lock:
        return own_lock(matrix, name)
    lock, additions = exported_lock(matrix, name), _additions(matrix, name)
    return with_additions(lock, additions) if additions else lock


def current_lock(matrix: Matrix, name: str) -> Lock:
    """The lock, or an error that says how it has fallen behind."""
    environment, lock = environment_of(matrix, name), stored_lock(matrix, name)
    markers, source = _reference_markers(environment, lock), f"envs/{name}.in"
    if environment.uv_lock:
        uv_lock, source = uv_lock_of(matrix, name), matrix.path.name
        changes = [*_unmet(environment, lock, uv_lock.declared()), *uv_lock.moved_sources(markers)]
        _require_unchanged(matrix, uv_lock.path, "pyproject.toml", changes, "uv lock")
        if lock.inputs is None and not (environment.add or any(each.wheel for each in environment.external)):
            return lock
    inputs = environment_inputs(matrix, name)
    if not environment.uv_lock:
        lock = replace(lock, index_options=tuple(inputs.index_options), uv_settings=inputs.uv_settings)
    elif lock.inputs is None:
        lock = replace(lock, inputs=())
    changes = [
        *_unmet(environment, lock, inputs.requirements),
        *sources.substitutes(lock.uv_settings, lock.select(markers), markers),
    ]
    changes = (
        changes or [*_changed_inputs(environment, inputs, lock)] or [*_replaced(matrix, environment, lock)]
    )
    _require_unchanged(matrix, own_lock_path(matrix, name), source, changes, "attn-qa lock")
    return lock


def gaps(matrix: Matrix, name: str, lock: Lock) -> list[str]:
    """What a current lock does not hold yet, and would if it were made again."""
    environment = environment_of(matrix, name)
    unhashed = [each.name for each in environment.external if external_pins.is_unhashed(lock, each)]
    found = [f"it holds no hash or commit for {package}" for package in unhashed]
    if not environment.uv_lock and lock.inputs is not None:
        lines = sources.input_lines(lock.uv_settings, lock)
        found += ["it was made without the project's uv settings"] if set(lines) - set(lock.inputs) else []
    return found


def lock_hash(matrix: Matrix, name: str) -> str:
    """Names the lock in results. Line endings and a byte order mark do not change it."""
    environment = environment_of(matrix, name)
    if environment.existing:
        return NO_LOCK
    if not environment.uv_lock:
        return own_lock(matrix, name).hash
    # Not its export, whose wording may change with uv.
    parts = [read_text(lock_path(matrix, name)), *sorted(environment.extras)]
    parts += [f"member {member}" for member in sorted(environment.members)]
    if environment.dependency_groups is not None:
        parts.append(f"groups {sorted(environment.dependency_groups)}")
    return text_hash("\n".join([*parts, own.hash] if (own := _additions(matrix, name)) else parts))


def pinned_versions(matrix: Matrix, name: str) -> dict[str, str]:
    """The same on any machine: for Linux on x86-64, under the environment's Python or else the newest."""
    environment, lock = environment_of(matrix, name), stored_lock(matrix, name)
    versions = {pin.name: pin.label for pin in lock.select(_reference_markers(environment, lock)).values()}
    return versions | {external.name: external.version for external in environment.external}


def _uv_settings(matrix: Matrix, environment: Environment) -> UvSettings:
    root, (top, _) = matrix.root.absolute(), repository.locate(matrix)
    folder = (root / environment.uv_lock).parent if environment.uv_lock else root / environment.project_path
    return read_uv_settings(folder, root, top)


def _additions(matrix: Matrix, name: str) -> Lock | None:
    """Not a lock that is left over from before the environment had `uv_lock`."""
    if not adds_to_uv_lock(matrix.environments[name]) or not own_lock_path(matrix, name).exists():
        return None
    lock = own_lock(matrix, name)
    return lock if BESIDE_UV_LOCK in (lock.inputs or ()) else None


def _require_one_source(environment: Environment, inputs: Inputs) -> None:
    """An external package is left out of the lock, and would silently replace what the `.in` names."""
    externals = {external.name: external for external in environment.external}
    for asked in inputs.requirements:
        if not (external := externals.get(asked.name)) or (asked.marker and not asked.url):
            continue
        other_file = asked.url and asked.url not in (external.wheel, external.sdist)
        if other_file or not asked.specifier.contains(external.version, prereleases=True):
            raise BrokenEnvironment(
                f"envs/{environment.name}.in asks for {asked}, and the matrix has {external.name} "
                f"{external.version} under `external`. Remove one of the two."
            )


def _require_unchanged(matrix: Matrix, path: Path, source: str, changes: list[str], command: str) -> None:
    if changes:
        shown = os.path.relpath(path, matrix.root)
        raise BrokenEnvironment(
            f"{shown} is stale, older than {source}: {'; '.join(changes)}. Run `{command}`."
        )


def _changed_inputs(environment: Environment, inputs: Inputs, lock: Lock) -> Iterator[str]:
    if lock.inputs is None:
        return
    lines = input_lines(environment, inputs)
    if any(
        line.startswith((sources.PREFIX, external_pins.SOURCE_LINE)) for line in {*lock.inputs} - {*lines}
    ):
        lines += later_input_lines(environment, inputs, lock)
    yield from (f"`{line}` is new" for line in lines if line not in lock.inputs)
    yield from (f"`{line}` is gone" for line in lock.inputs if line not in lines)


def _replaced(matrix: Matrix, environment: Environment, lock: Lock) -> Iterator[str]:
    """Local wheels that are no longer the locked ones. A warm venv would go on with the old."""
    files = [(local_path(pin.requirement, matrix.root), pin.hashes) for pin in lock.pins if pin.place]
    files += [
        (external_pins.local_file(matrix.root, external.wheel), external_pins.digests(lock, external))
        for external in environment.external
    ]
    for path, hashes in files:
        if path and hashes and path.is_file() and f"sha256:{file_hash(path)}" not in hashes:
            yield f"{os.path.relpath(path, matrix.root)} is another file than the locked one"


def _reference_markers(environment: Environment, lock: Lock) -> Mapping[str, str]:
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    newest_first = (f"3.{minor}" for minor in range(int(NEWEST_PYTHON[2:]), 7, -1))
    supported = (version for version in newest_first if f"{version}.99" in SpecifierSet(lock.python))
    python = environment.python or next(supported, NEWEST_PYTHON)
    return markers_for(python) | linux | {"platform_machine": "x86_64"}


def _unmet(environment: Environment, lock: Lock, requirements: Iterable[Requirement]) -> Iterator[str]:
    markers = dict(_reference_markers(environment, lock))
    pins = lock.select(markers)
    waived = left_out(environment) | (lock.uv_settings.waived if environment.uv_lock else set())
    waived |= {canonicalize_name(Requirement(text).name) for text in environment.overrides}
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name in waived or (requirement.marker and not requirement.marker.evaluate(markers)):
            continue
        if name not in pins:
            yield f"{requirement} is asked for and not locked"
        elif (version := pins[name].release) and not requirement.specifier.contains(
            version, prereleases=True
        ):
            yield f"{requirement} is asked for, and {version} is locked"
