"""Gathering into one folder all that a machine with no network needs."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from attn_qa import files
from attn_qa.envs.build import external, external_build, fresh, image
from attn_qa.envs.build.spec import spec_for
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import file_hash
from attn_qa.envs.installer import Installer
from attn_qa.envs.interpreter import can_install
from attn_qa.envs.lock import external_pins, locks
from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import Lock, Pin
from attn_qa.envs.lock.pip_compile import resolve
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.variants import each_variant, environment_of
from attn_qa.envs.wheelhouse import manifest
from attn_qa.installed import markers_for
from attn_qa.matrix import Environment, External, Matrix
from attn_qa.process import say


@dataclass(frozen=True)
class Wheelhouse:
    matrix: Matrix
    folder: Path
    python: str | None = None
    """The other machine's version, for environments that name none."""
    for_image: bool = False

    def add_environment(self, name: str, *, externals: bool = True) -> None:
        environment, lock = environment_of(self.matrix, name), locks.current_lock(self.matrix, name)
        installer = self._installer(name, lock)
        python = environment.python or self._default_python
        pins = lock.select(markers_for(python))
        wanted = self._wanted(environment, pins)
        say(f"Gathering {len(wanted)} packages for {environment.label}.")
        groups = defaultdict(list)
        for pin in wanted:
            if pin.version:
                groups[pin.indexes, bool(pin.hashes)].append(pin)
            elif pin.commit:
                self._build_commit(installer, pin)
            elif "://" in pin.place and not pin.folder(self.matrix.root):
                self._download(installer, [pin], python, fresh.carried_folder(self.folder, pin))
        for (indexes, hashed), group in groups.items():
            self._download(installer.held_to(indexes, hashed=hashed), group, python, self.folder)
        folders = [folder for pin in wanted if (folder := pin.folder(self.matrix.root))]
        folders += [self.matrix.root / environment.project_path] if environment.project != "none" else []
        tools = [tool for folder in folders for tool in read_pyproject(folder).build_requires]
        tools += fresh.tools_in_venv(lock, [pin.name for pin in wanted])
        if any(self.folder.rglob("*.tar.gz")):
            tools += [Requirement("setuptools"), Requirement("wheel")]
        # What builds with torch builds against the venv's own.
        self._add_resolved(installer, tools, python, prefer=pins.values(), exclude=["torch"])
        torch = pins["torch"].release if "torch" in pins and not self.for_image else None
        target = external.Target(lock, python, torch)
        for package in environment.external if externals else ():
            if not (self.for_image and package.name in environment.borrow) and not self._holds(
                package, target
            ):
                self._add_external(name, package, target)

    def add_tools(self) -> None:
        """nox, uv and all else that attn-qa requires, for `pip install --no-index`."""
        requirements = [Requirement(text) for text in metadata.requires("attn-qa") or ()]
        self._add_resolved(self._installer("wheelhouse"), requirements, self._default_python)

    def adopt(
        self,
        wheel: Path,
        *,
        origin: str,
        torch: str | None,
        architectures: Sequence[int],
        lacks: Sequence[str],
        complete: bool,
    ) -> manifest.Manifest:
        """Take in an operator's own build, with a manifest of what they say about it."""
        name, _ = manifest.name_and_version(wheel)
        users = [
            (at_variant, environment, package)
            for at_variant, environment in each_variant(self.matrix)
            for package in environment_of(at_variant, environment).external
            if package.name == name
        ]
        if not users:
            raise BrokenEnvironment(f"No environment lists {name} under `external`, so none would use it.")
        declared = manifest.declared_features(wheel)
        lacking = [*lacks, *(feature for feature, present in declared.items() if not present)]
        if complete and lacking:
            raise BrokenEnvironment(f"{wheel.name} cannot be --complete: it lacks {', '.join(lacking)}.")
        if not (complete or lacking or declared):
            raise BrokenEnvironment(
                f"{wheel.name} does not list its features. Say --complete, or what it --lacks."
            )
        described = manifest.describe(
            wheel,
            origin=external_pins.public(origin),
            torch=torch or "",
            cut_down=bool(lacking),
            architectures=tuple(architectures),
            lacks=tuple(lacks),
        )
        served = [(at, environment) for at, environment, each in users if described.stands_for(each.version)]
        if not served:
            asked = " or ".join(sorted({package.version for _, _, package in users}))
            raise BrokenEnvironment(f"{wheel.name} is {described.version}, and the matrix asks for {asked}.")
        if not torch:
            described = described.model_copy(update={"torch": _locked_torch(*served[0])})
        external.copy_into(self.folder, manifest.Wheel(wheel, described))
        return described

    @property
    def _default_python(self) -> str:
        return self.python or platform.python_version()

    def _installer(self, name: str, lock: Lock | None = None) -> Installer:
        """Another wheelhouse may feed this one, but it cannot feed itself."""
        installer = locks.installer_for(self.matrix, name, lock)
        itself = installer.wheelhouse and installer.wheelhouse.samefile(self.folder)
        return replace(installer, wheelhouse=None) if itself else installer

    def _wanted(self, environment: Environment, pins: dict[str, Pin]) -> list[Pin]:
        lent = image.borrowable(pins, environment) if self.for_image else set()
        if not lent:
            return list(pins.values())
        own = image.not_borrowed(pins, environment, lent)
        # What our packages share with torch travels too, in case the image's copy is too old for them.
        shared = {name for name in lent if own.intersection(pins[name].via)} - {"torch", *environment.borrow}
        return [pins[name] for name in sorted(own | shared)]

    def _download(self, installer: Installer, pins: Sequence[Pin], python: str, folder: Path) -> None:
        held = {
            f"sha256:{file_hash(wheel)}" for wheel in _wheels_of(pins, folder) if can_install(python, wheel)
        }
        pins = [pin for pin in pins if held.isdisjoint(pin.hashes)]
        if not pins:
            return
        with installer.scratch() as scratch:
            # pip would judge markers by the Python that runs it.
            text = "".join(replace(pin, marker=None).render() for pin in pins)
            files.write(scratch / "pins.txt", text, files.OWN)
            installer.pip(
                *("download", "--no-deps", f"--python-version={python}"),
                *(f"--dest={folder}", *installer.pip_sources, f"--requirement={scratch / 'pins.txt'}"),
                title="Downloading wheels",
            )

    def _add_resolved(
        self,
        installer: Installer,
        requirements: list[Requirement],
        python: str,
        prefer: Iterable[Pin] = (),
        exclude: Sequence[str] = (),
    ) -> None:
        if requirements:
            options = (f"--python-version={python}", "--only-binary=:all:")
            title = "Choosing tools"
            lock = resolve(
                installer, Inputs(requirements), *options, title=title, prefer=prefer, exclude=exclude
            )
            self._download(installer, lock.pins, python, self.folder)

    def _build_commit(self, installer: Installer, pin: Pin) -> None:
        folder = fresh.carried_folder(self.folder, pin)
        if any(folder.glob("*.whl")):
            return
        with installer.scratch() as scratch:  # No hash would show that pip's own copy was cut short.
            installer.pip(
                *("wheel", "--no-deps", f"--wheel-dir={scratch}", *installer.pip_sources, pin.requirement),
                title=f"Building {pin.name} at {pin.label}",
            )
            for wheel in scratch.glob("*.whl"):
                files.write(folder / wheel.name, wheel, manifest.WHEEL)

    def _holds(self, package: External, target: external.Target) -> bool:
        """Whether each GPU asked for has a sound wheel. Our own build may lack only what a new one would."""
        may_lack = set(external_build.left_out(external_build.build_variables(package, target.lock)))
        wheels = [
            wheel
            for wheel in manifest.wheels_in(self.folder)
            if wheel.manifest.name == package.name and file_hash(wheel.path) == wheel.manifest.sha256
            if not (wheel.manifest.cut_down and external_build.is_origin(wheel.manifest.origin))
            or may_lack.issuperset(wheel.manifest.lacks)
        ]
        targets = [
            replace(target, capability=capability) for capability in _capabilities(package, target.lock)
        ]
        return all(any(not each.refusal(package, wheel) for wheel in wheels) for each in targets)

    def _add_external(self, name: str, package: External, target: external.Target) -> None:
        installer = self._installer(name, target.lock)
        if (package.index or package.wheel) and not installer.wheelhouse:
            with installer.scratch() as scratch:
                external.copy_into(self.folder, external.download(installer, target, package, scratch))
            return
        # It builds against the environment's torch, under the other machine's Python.
        spec = spec_for(self.matrix, name, python=".".join(target.python.split(".")[:2]))
        bare = spec.environment.model_copy(update={"external": (package,), "project": "none"})
        with installer.scratch() as scratch:
            spec = replace(spec, installer=installer, environment=bare, folder=scratch / name)
            fresh.build(spec, {})
            for capability in _capabilities(package, target.lock):
                external.copy_into(
                    self.folder, external.obtain(replace(spec, capability=capability), package)
                )


def _wheels_of(pins: Sequence[Pin], folder: Path) -> list[Path]:
    names = {pin.name for pin in pins}
    return [wheel for wheel in folder.glob("*.whl") if manifest.name_and_version(wheel)[0] in names]


def _capabilities(package: External, lock: Lock) -> list[tuple[int, int] | None]:
    """Those that a build made now would be for. None alone if it would be for all."""
    built = external_build.architectures(external_build.build_variables(package, lock))
    return [divmod(architecture, 10) for architecture in built] or [None]


def _locked_torch(matrix: Matrix, name: str) -> str:
    if "torch" in matrix.environments[name].vary:
        raise BrokenEnvironment(f"Environment {name} varies torch. Say with --torch which this wheel is for.")
    locked = locks.pinned_versions(matrix, name).get("torch")
    return f"=={locked}" if locked else ""
