"""Making locks."""

import codecs
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from attn_qa.envs import locks
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text, replace_text
from attn_qa.envs.inputs import Inputs
from attn_qa.envs.installer import Installer
from attn_qa.envs.lockfile import Lock, Pin, parse_lock
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.variants import each_variant, environment_of
from attn_qa.matrix import Environment, External, Matrix, choices
from attn_qa.process import say


def resolve(
    installer: Installer,
    inputs: Inputs,
    *options: str,
    title: str,
    prefer: Iterable[Pin] = (),
    exclude: Collection[str] = (),
    overrides: Collection[str] = (),
    own_index: bool = False,
) -> Lock:
    """Pin `inputs` with hashes, keeping the versions in `prefer` wherever they still fit."""
    with installer.scratch() as scratch:
        output = scratch / "lock.txt"
        output.write_text("".join(pin.render() for pin in prefer), encoding="utf-8")
        arguments = []
        files: dict[str, Collection[object]] = {
            "": [*inputs.requirements, *inputs.unnamed],
            "--constraints=": inputs.constraints,
            "--excludes=": exclude,
            "--overrides=": overrides,
        }
        for option, lines in files.items():
            if lines or not option:
                file = scratch / f"{option.strip('-=') or 'requirements'}.in"
                file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
                arguments.append(f"{option}{file}")
        installer.uv(
            *("pip", "compile", "--quiet", "--generate-hashes", f"--python={sys.executable}"),
            *(*arguments, *options, *installer.sources, f"--output-file={output}"),
            title=title,
            own_index=own_index,
        )
        return parse_lock(read_text(output), "uv's output", installer.root)


def write_lock(
    matrix: Matrix,
    name: str,
    *,
    upgrade: bool = False,
    upgrade_packages: Collection[str] = (),
    external_indexes: bool = True,
) -> bool:
    """Lock one environment, moving as few pins as it can. Returns whether the file changed."""
    environment, path = environment_of(matrix, name), locks.lock_path(matrix, name)
    inputs = locks.environment_inputs(matrix, name)
    installer = locks.installer_for(matrix, name, inputs.index_options)
    before = _earlier_lock(matrix, name)
    kept = [pin for pin in before.pins if not upgrade and pin.name not in upgrade_packages]
    lock = resolve(
        installer,
        replace(inputs, requirements=[_at_locked_commit(item, before, kept) for item in inputs.requirements]),
        *("--universal", f"--python-version={environment.python or _oldest_python(matrix)}"),
        title=f"Locking {environment.label}",
        prefer=kept,
        exclude=locks.left_out(environment),
        overrides=environment.overrides,
    )
    _require_axes(environment, lock)
    hashes = {}
    for external in environment.external:
        key = f"{external.name}=={external.version}"
        hashes[key] = before.external_hashes.get(key) or _published_hashes(
            installer, external, external_indexes
        )
    text = replace(lock, inputs=locks.input_lines(environment, inputs), external_hashes=hashes).render()
    if (
        path.exists()
        and path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") == text.encode()
    ):
        return False
    replace_text(path, text)
    return True


def write_locks(matrix: Matrix, names: Sequence[str] = ()) -> None:
    """Lock the named environments, or all, but for those that have a uv.lock of their own."""
    for at_variant, name in each_variant(matrix, names):
        if not matrix.environments[name].uv_lock:
            write_lock(at_variant, name)


def _require_axes(environment: Environment, lock: Lock) -> None:
    known = ["python", *(each.name for each in environment.external)]
    known += [pin.name for pin in lock.pins if pin.version]
    for axis in environment.varied:
        if axis not in known:
            raise BrokenEnvironment(
                f"Environment {environment.name} varies {axis}, which its lock does not pin to a version; "
                f"{choices(axis, known)}."
            )


def _at_locked_commit(requirement: Requirement, before: Lock, kept: Iterable[Pin]) -> Requirement:
    """uv would follow a branch to its new head whenever anything else is locked."""
    for pin in kept:
        if pin.commit and pin.name == requirement.name and str(requirement) in (before.inputs or ()):
            requirement = Requirement(str(requirement))
            requirement.url = Requirement(pin.requirement).url
    return requirement


def _earlier_lock(matrix: Matrix, name: str) -> Lock:
    path = locks.lock_path(matrix, name)
    try:
        return locks.stored_lock(matrix, name)
    except BrokenEnvironment:
        if (
            path.exists()
            and b"# attn-qa lock, format " in (text := path.read_bytes())
            and b"format 1." not in text
        ):
            raise  # A later attn-qa wrote it, and would lose it.
        return Lock(())  # Missing, or left with a merge conflict.


def _oldest_python(matrix: Matrix) -> str:
    supported = SpecifierSet(read_pyproject(matrix.root).requires_python)
    candidates = (f"3.{minor}" for minor in range(int(locks.OLDEST_PYTHON[2:]), 30))
    return next((version for version in candidates if f"{version}.99" in supported), locks.OLDEST_PYTHON)


def _published_hashes(installer: Installer, external: External, ask_index: bool) -> tuple[str, ...]:
    """The hashes of an external package's published files, if its index can be asked now."""
    if external.sdist or installer.wheelhouse or (external.index and not ask_index):
        return ()
    if external.index:
        installer = replace(installer, index_options=(f"--default-index={external.index}",))
    inputs = Inputs([Requirement(f"{external.name}=={external.version}")])
    try:
        lock = resolve(
            *(installer, inputs, "--no-deps", "--universal", f"--python-version={locks.OLDEST_PYTHON}"),
            title=f"Looking up {external.name}",
            own_index=bool(external.index),
        )
    except BrokenEnvironment:
        say(
            f"warning: {external.index or 'the index'} gave no {external.name} {external.version} "
            f"(see {installer.log}), so the lock holds no hash for it. Lock this environment again later."
        )
        return ()
    return tuple(digest for pin in lock.pins for digest in pin.hashes)
