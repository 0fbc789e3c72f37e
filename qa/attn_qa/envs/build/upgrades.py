"""An environment with some of its pins lifted. Nothing here touches its lock."""

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from attn_qa.envs.build.spec import spec_for
from attn_qa.envs.build.venvs import prepare_spec
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.lock import locks
from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import Lock, asked_for
from attn_qa.envs.lock.pip_compile import resolve
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.uv_settings import Source
from attn_qa.envs.venv import Venv
from attn_qa.matrix import Matrix


def versions_in(lock: Lock) -> dict[str, str]:
    return {pin.name: pin.version for pin in lock.pins if pin.version}


class Upgrades:
    def __init__(self, matrix: Matrix, name: str, hold: Collection[str] = ()) -> None:
        self._spec = spec = spec_for(matrix, name)
        self.locked = Lock(tuple(replace(pin, marker=None) for pin in spec.pins.values()))
        self.asked_for = asked_for(spec.pins)
        versions = versions_in(self.locked)
        if unknown := {*spec.environment.hold, *hold} - spec.pins.keys() - locks.left_out(spec.environment):
            raise BrokenEnvironment(
                f"Cannot hold {', '.join(sorted(unknown))}: the lock of {name} has no such pin."
            )
        borrowed = spec.image.lend(spec.pins, spec.environment) if spec.image else {}
        held = {*spec.environment.hold, *hold, *borrowed, *spec.environment.varied} & versions.keys()
        inputs, settings = self._inputs(matrix), spec.lock.uv_settings
        # Each package stays with its index, or at its place.
        self._settings = replace(
            settings,
            sources={pin.name: (Source(index=pin.indexes[0]),) for pin in self.locked.pins if pin.indexes},
            overrides=tuple(item for item in settings.overrides if self._is_from_default_index(item)),
        )
        # The project could not go in beside what it refuses, and that would be no news about a package.
        project = read_pyproject(spec.project).dependencies if spec.environment.project != "none" else ()
        self._lifted = Inputs(
            requirements=[_lift(item, versions) for item in inputs.requirements if not item.url],
            constraints=[
                *(_lift(item, versions) for item in inputs.constraints),
                *(item for item in project if not item.url),
                *_exactly({package: versions[package] for package in held}),
            ],
            unnamed=[pin.requirement for pin in self.locked.pins if not pin.version],
            uv_settings=self._settings,
        )

    def newest(self) -> Lock:
        return self._resolve({}, free=versions_in(self.locked))

    def moved(self, to: Mapping[str, str], free: Collection[str] = ()) -> Lock | None:
        """`to` exactly, `free` as new as they can be, and the rest as locked unless they must follow.

        None if no such environment exists.
        """
        try:
            return self._resolve(to, free)
        except BrokenEnvironment as error:
            if "No solution found" not in str(error):  # A silent index, say, proves nothing.
                raise
            return None

    def releases(self, name: str, after: str, up_to: str) -> Iterator[str]:
        """Oldest first, and ending with `up_to`. Pre-releases count only if either end is one."""
        early = Version(after).is_prerelease or Version(up_to).is_prerelease
        while Version(after) < Version(up_to):
            lock = resolve(
                self._spec.installer,
                # `>` alone would pass over the post-releases of `after`.
                Inputs(
                    [Requirement(f"{name}>={after},!={after},<={up_to}")],
                    uv_settings=replace(self._settings, overrides=()),
                ),
                *("--no-deps", "--resolution=lowest", f"--prerelease={'allow' if early else 'disallow'}"),
                f"--python-version={self._spec.interpreter.version}",
                title=f"Listing the versions of {name}",
            )
            after = versions_in(lock)[name]
            if after != up_to:
                yield after
        yield up_to

    @contextlib.contextmanager
    def prepare(self, lock: Lock, capability: tuple[int, int] | None) -> Iterator[Venv]:
        """A venv of its own, so that the suites' venv stays as it is."""
        spec = self._spec
        lock = replace(
            spec.lock,
            pins=lock.pins,
            uv_settings=replace(spec.lock.uv_settings, sources=self._settings.sources),
        )
        folder = spec.installer.home / "canary" / spec.environment.label
        with prepare_spec(
            replace(spec, lock=lock, lock_hash=lock.hash, folder=folder, capability=capability)
        ) as venv:
            yield replace(venv, concessions=venv.concessions | {"unlocked": "the canary chose the packages"})

    def _is_from_default_index(self, requirement: Requirement) -> bool:
        pin = self._spec.pins.get(canonicalize_name(requirement.name))
        return not pin or bool(pin.version and not pin.indexes)

    def _inputs(self, matrix: Matrix) -> Inputs:
        environment = self._spec.environment
        if not environment.uv_lock:
            return locks.environment_inputs(matrix, environment.name)
        declared = [
            *locks.uv_lock_of(matrix, environment.name).declared(),
            *map(Requirement, environment.add),
        ]
        versions = versions_in(self.locked)
        return Inputs([*declared, *(Requirement(name) for name in sorted(self.asked_for & versions.keys()))])

    def _resolve(self, to: Mapping[str, str], free: Collection[str]) -> Lock:
        spec = self._spec
        return resolve(
            spec.installer,
            replace(self._lifted, constraints=[*self._lifted.constraints, *_exactly(to)]),
            f"--python-version={spec.interpreter.version}",
            title=f"Resolving {spec.environment.name}",
            prefer=[pin for pin in self.locked.pins if pin.name not in free],
            exclude=locks.left_out(spec.environment),
            overrides=spec.environment.overrides,
        )


def _lift(requirement: Requirement, versions: Mapping[str, str]) -> Requirement:
    """An exact pin becomes a floor. A range stays: it says what the environment allows."""
    clauses = [
        clause
        for clause in requirement.specifier
        if clause.operator not in ("==", "===") or "*" in clause.version
    ]
    lifted = copy.copy(requirement)
    lifted.specifier = SpecifierSet(",".join(map(str, clauses)))
    if locked := versions.get(canonicalize_name(requirement.name)):
        lifted.specifier &= f">={Version(locked).public}"
    return lifted


def _exactly(versions: Mapping[str, str]) -> Iterable[Requirement]:
    return (Requirement(f"{name}=={version}") for name, version in versions.items())
