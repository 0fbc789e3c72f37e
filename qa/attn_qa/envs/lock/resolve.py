"""Making locks."""

import codecs
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.installer import Installer
from attn_qa.envs.lock import external_pins, locks
from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import GIT_URL, LOCK, Lock, Pin
from attn_qa.envs.lock.pip_compile import resolve
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.variants import each_variant, environment_of
from attn_qa.matrix import Environment, External, Matrix, choices


def write_lock(
    matrix: Matrix,
    name: str,
    *,
    upgrade: bool = False,
    upgrade_packages: Collection[str] = (),
    external_indexes: bool = True,
    prefer: Sequence[Pin] = (),
) -> bool:
    """Lock one environment, moving as few pins as it can. Returns whether the file changed.

    Beside a uv.lock it locks what the matrix adds, if anything. `prefer` stands in for the earlier pins.
    """
    environment, path = environment_of(matrix, name), locks.own_lock_path(matrix, name)
    if not locks.has_own_lock(environment):
        return False
    files.check_writable(path, LOCK)
    inputs, exclude = locks.environment_inputs(matrix, name), locks.left_out(environment)
    lines = locks.input_lines(environment, inputs)
    if environment.uv_lock:
        inputs, supplied = _beside(locks.exported_lock(matrix, name), inputs)
        exclude |= supplied
    installer = locks.installer_for(matrix, name, inputs)
    before = _earlier_lock(matrix, name)
    kept = [pin for pin in before.pins if not upgrade and pin.name not in upgrade_packages]
    python = environment.python or _oldest_python(matrix, environment)
    lock = resolve(
        *(installer, inputs, "--universal", f"--python-version={python}"),
        title=f"Locking {environment.label}",
        prefer=prefer or kept,
        exclude=sorted(exclude),
        overrides=environment.overrides,
        commits=_locked_commits(before, kept),
    )
    _require_axes(environment, lock)
    hashes = {}
    for external in environment.external:
        held = external_pins.digests(before, external)
        if not held or external.name in upgrade_packages or _follows(installer, external, held, upgrade):
            held = external_pins.look_up(installer, external, python, network=external_indexes) or held
        hashes[external_pins.key(external)] = held
    lines += locks.later_input_lines(environment, inputs, lock)
    text = replace(lock, inputs=lines, external_hashes=hashes).render()
    if (
        path.exists()
        and files.read(path, LOCK).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") == text.encode()
    ):
        return False
    files.write(path, text, LOCK)
    return True


def write_locks(matrix: Matrix, names: Sequence[str] = ()) -> None:
    """Lock the named environments, or all, in each variant. A uv.lock is never written."""
    for at_variant, name in each_variant(matrix, names):
        write_lock(at_variant, name)


def _beside(exported: Lock, inputs: Inputs) -> tuple[Inputs, set[str]]:
    """Hold the added packages to uv.lock's versions. Also returns what only uv.lock can supply."""
    supplied = {
        pin.name
        for pin in exported.pins
        if not pin.version or "+" in pin.version or any(index.explicit for index in pin.indexes)
    }
    constraints = [
        Requirement(f"{pin.requirement} ; {pin.marker}" if pin.marker else pin.requirement)
        for pin in exported.pins
        if pin.name not in supplied
    ]
    pinned, settings = {pin.name for pin in exported.pins}, inputs.uv_settings
    own = {name: entries for name, entries in settings.sources.items() if name not in pinned}
    return replace(inputs, constraints=constraints, uv_settings=replace(settings, sources=own)), supplied


def _follows(installer: Installer, external: External, held: Sequence[str], upgrade: bool) -> bool:
    """A wheel in the checkout is the project's to replace, and a branch moves. A published file must not."""
    return bool(external_pins.local_file(installer.root, external.wheel)) or (upgrade and "git:" in held[0])


def _require_axes(environment: Environment, lock: Lock) -> None:
    known = ["python", *(each.name for each in environment.external)]
    known += [pin.name for pin in lock.pins if pin.version]
    for axis in environment.varied:
        if axis not in known:
            raise BrokenEnvironment(
                f"Environment {environment.name} varies {axis}, which its lock does not pin to a version; "
                f"{choices(axis, known)}."
            )


def _locked_commits(before: Lock, kept: Iterable[Pin]) -> dict[str, str]:
    """uv would follow a branch to its new head whenever anything else is locked."""

    def package(url: str) -> tuple[str, str]:
        git = GIT_URL.match(url)
        subdirectory = url.partition("subdirectory=")[2].partition("&")[0]
        return external_pins.public(git["repository"]).removesuffix(".git") if git else url, subdirectory

    locked = {package(pin.place): pin.place for pin in kept if pin.commit}
    urls = (word for line in before.inputs or () for word in line.split() if word.startswith("git+"))
    return {url: locked[package(url)] for url in urls if package(url) in locked}


def _earlier_lock(matrix: Matrix, name: str) -> Lock:
    path = locks.own_lock_path(matrix, name)
    try:
        return locks.own_lock(matrix, name)
    except BrokenEnvironment:
        if (
            path.exists()
            and b"# attn-qa lock, format " in (text := files.read(path, LOCK))
            and b"format 1." not in text
        ):
            raise  # A later attn-qa wrote it, and would lose it.
        return Lock(())  # Missing, or left with a merge conflict.


def _oldest_python(matrix: Matrix, environment: Environment) -> str:
    folder = (matrix.root / environment.uv_lock).parent if environment.uv_lock else matrix.root
    supported = SpecifierSet(read_pyproject(folder).requires_python)
    candidates = (f"3.{minor}" for minor in range(int(locks.OLDEST_PYTHON[2:]), 30))
    return next((version for version in candidates if f"{version}.99" in supported), locks.OLDEST_PYTHON)
