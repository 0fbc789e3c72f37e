"""FA2 and FA3, which go in after the lock: from a wheelhouse, a URL or an index, or built once."""

import json
import platform
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from attn_qa import files
from attn_qa.envs.audit.installed import by_name
from attn_qa.envs.build import external_build, usage
from attn_qa.envs.build.spec import Spec
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.file_locks import exclusively
from attn_qa.envs.files import file_hash, text_hash
from attn_qa.envs.installer import Installer
from attn_qa.envs.interpreter import can_install
from attn_qa.envs.lock import external_pins
from attn_qa.envs.lock.lockfile import Lock
from attn_qa.envs.wheelhouse import manifest
from attn_qa.envs.wheelhouse.manifest import Manifest, Wheel
from attn_qa.matrix import External


@dataclass(frozen=True)
class Target:
    """What a wheel must suit. What is None is not known, and so not checked."""

    lock: Lock
    python: str
    torch: str | None
    capability: tuple[int, int] | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Target":
        locked = pin.release if (pin := spec.pins.get("torch")) else None
        torch = spec.image.distributions["torch"].version if spec.image else locked
        return cls(spec.lock, spec.interpreter.version, torch, spec.capability)

    def refusal(self, external: External, wheel: Wheel) -> str | None:
        about, capability = wheel.manifest, self.capability
        if (about.name, about.version) != manifest.name_and_version(wheel.path):
            return f"has a manifest for {about.name} {about.version}"
        if not about.stands_for(external.version):
            return f"is version {about.version}, and the matrix asks for {external.version}"
        if not can_install(self.python, wheel.path):
            return f"is not for Python {'.'.join(self.python.split('.')[:2])} on this platform"
        if self.torch and not SpecifierSet(about.torch).contains(self.torch, prereleases=True):
            return f"was built for torch{about.torch}, and this environment has {self.torch}"
        if capability and not about.runs_on(capability):
            built = ", ".join(f"SM{architecture}" for architecture in about.architectures)
            return f"was built for {built}, and this GPU is SM{capability[0]}{capability[1]}"
        return self._other_source(external, about)

    def _other_source(self, external: External, about: Manifest) -> str | None:
        """An operator's own build may stand in for an index's or an sdist's, and not for a named wheel."""
        locked, origin = external_pins.digests(self.lock, external), external_pins.public(about.origin)
        fetched = origin == external_pins.public(external.wheel or external.index or "")
        if locked and (fetched or external.wheel) and f"sha256:{about.sha256}" not in locked:
            return f"came from {origin} with the hash sha256:{about.sha256}, which the lock does not hold"
        if external.wheel and not (locked or fetched):
            return f"came from {origin}, and the matrix names {external_pins.public(external.wheel)}"
        wanted = external_build.origin(self.lock, external)
        if external.sdist and external_build.is_origin(origin) and origin != wanted:
            return f"was {origin}, and must be {wanted}"
        return None


def offered(spec: Spec, external: External) -> Wheel | None:
    """The wheelhouse's wheel for this machine. If it has only wheels for others, that is an error."""
    folder, local = spec.installer.wheelhouse, external_pins.local_file(spec.installer.root, external.wheel)
    paths = manifest.wheel_files(folder) if folder and not (local and local.exists()) else []
    prefix = external.name.replace("-", "_") + "-"
    refusals, wheels = [], []
    for path in (path for path in paths if path.name.lower().startswith(prefix)):
        if not manifest.manifest_path(path).exists():
            refusals.append(f"{path.name} has no manifest (write one with `attn-qa wheelhouse --adopt`)")
        elif refusal := Target.of(spec).refusal(external, wheel := Wheel(path, manifest.read_manifest(path))):
            refusals.append(f"{path.name} {refusal}")
        else:
            wheels.append(wheel)
    if refusals and not wheels:
        raise BrokenEnvironment(f"No {external.name} wheel in {folder} will do: {'; '.join(refusals)}.")
    return min(wheels, key=lambda wheel: wheel.manifest.cut_down, default=None)


def obtain(spec: Spec, external: External) -> Wheel:
    """The wheel to install. The venv must hold torch already, since an sdist builds against it."""
    if wheel := offered(spec, external):
        return wheel
    key = f"{external.name}-{external.version}-{_cache_key(spec, external)}"
    folder = spec.installer.home / "wheels" / key
    with exclusively(usage.beside(folder, "lock"), f"another run that makes {external.name}"):
        usage.note(folder, spec.matrix_path)
        for path in sorted(folder.glob("*/*.whl")):
            wheel = Wheel(path, manifest.read_manifest(path))
            if wheel.manifest.runs_on(spec.capability):
                return wheel
        with spec.installer.scratch() as scratch:
            wheel = _make(spec, external, made := scratch / "wheel")
            folder.mkdir(exist_ok=True)
            kept = made.rename(folder / wheel.manifest.sha256[:16])  # With its manifest, or not at all.
            return Wheel(kept / wheel.path.name, wheel.manifest)


def install(spec: Spec, wheel: Wheel) -> None:
    if "#" in str(wheel.path):
        raise BrokenEnvironment(f"uv cannot install {wheel.path}, as its path has a `#`. Rename that folder.")
    if (found := file_hash(wheel.path)) != wheel.manifest.sha256:
        raise BrokenEnvironment(
            f"{wheel.path} has the hash {found}, and its manifest says {wheel.manifest.sha256}. "
            "Copy it again, or remove it and its manifest."
        )
    # A cache of its own: two builds of one version share a file name, and uv could take one for the other.
    with spec.installer.scratch() as cache:
        spec.installer.uv(
            *("pip", "install", f"--python={spec.python}", "--no-deps", "--offline", wheel.path),
            title=f"Installing {wheel.path.name}",
            variables={"UV_CACHE_DIR": str(cache)},
        )


def download(installer: Installer, target: Target, external: External, folder: Path) -> Wheel:
    """Save `external.wheel`, or the wheel that `external.index` publishes, into an empty folder."""
    if installer.wheelhouse and not external_pins.local_file(installer.root, external.wheel):
        raise _not_in_wheelhouse(installer.wheelhouse, external)
    if external.wheel:
        path = external_pins.fetch_wheel(installer, external.wheel, folder)
    else:
        with installer.scratch() as scratch:
            installer.pip(
                *("download", "--no-deps", "--only-binary=:all:", f"--python-version={target.python}"),
                *(f"--dest={folder}", f"--index-url={external.index}"),
                external_pins.pip_argument(target.lock, external, scratch),
                title=f"Downloading {external.name} {external.version}",
            )
        (path,) = folder.glob("*.whl")
    origin = external_pins.public(str(external.wheel or external.index))
    cut_down = bool(external.wheel) and not all(manifest.declared_features(path).values())
    wheel = Wheel(path, manifest.describe(path, origin=origin, torch="", cut_down=cut_down))
    if refusal := target.refusal(external, wheel):
        raise BrokenEnvironment(f"{path.name} {refusal}.")
    return wheel


def copy_into(folder: Path, wheel: Wheel) -> None:
    """It replaces a build for the same torch and GPUs from the same kind of source. Others stay."""

    def purpose(about: Manifest) -> tuple[object, ...]:
        ours = about.origin if external_build.is_origin(about.origin) else None
        return about.file, about.torch, set(about.architectures), ours

    held, about = {each.path: each.manifest for each in manifest.wheels_in(folder)}, wheel.manifest
    same = (
        path
        for path, other in held.items()
        if other.sha256 == about.sha256 or purpose(other) == purpose(about)
    )
    first, further = folder / about.file, folder / manifest.FURTHER_BUILDS / about.sha256[:16] / about.file
    taken = first in held or (first.exists() and file_hash(first) != about.sha256)
    target = next(same, further if taken else first)
    files.check_writable(manifest.manifest_path(target), manifest.MANIFEST)
    if not target.exists() or not target.samefile(wheel.path):
        # Its manifest tells a wheel for ours, however damaged it is.
        files.write(target, wheel.path, files.OWN if target in held else manifest.WHEEL)
    manifest.write_manifest(target, wheel.manifest)


def recipe(spec: Spec, external: External) -> str:
    """What the wheel depends on, but for the torch and the GPU."""
    variables = external_build.build_variables(external, spec.lock).items()
    source = external.wheel or external.sdist or external.index
    if (local := external_pins.local_file(spec.installer.root, external.sdist)) and local.exists():
        source = file_hash(local) if local.is_file() else spec.checkout().of_sdist(local)
    hashes = external_pins.digests(spec.lock, external) or None
    made_with = sorted(each for each in variables if each[0] not in external_build.PACE)
    return json.dumps([external.version, source, hashes, made_with])


def is_unhashed(lock: Lock, external: External, about: Manifest) -> bool:
    """Whether it came from the network on trust. For an adopted wheel, its operator vouches."""
    sources = [external.wheel, external.index, external_build.origin(lock, external)]
    ours = external_pins.public(about.origin) in [external_pins.public(each) for each in sources if each]
    return ours and external_pins.is_unhashed(lock, external)


def _make(spec: Spec, external: External, folder: Path) -> Wheel:
    wheelhouse, target = spec.installer.wheelhouse, Target.of(spec)
    sdists = f"{external.name.replace('-', '[-_]')}-*.tar.gz"
    if external.index or external.wheel:
        wheel = download(spec.installer, target, external, folder)
    elif wheelhouse and not external.sdist and not any(wheelhouse.glob(sdists)):
        raise _not_in_wheelhouse(wheelhouse, external)
    elif refusal := target.refusal(external, wheel := external_build.build(spec, external, folder)):
        raise BrokenEnvironment(f"The wheel that was just built, {wheel.path.name}, {refusal}.")
    manifest.write_manifest(wheel.path, wheel.manifest)
    return wheel


def _cache_key(spec: Spec, external: External) -> str:
    """torch's RECORD tells its CUDA builds apart. Architectures are in each manifest below the key."""
    torch = (spec.image.distributions if spec.image else by_name(spec.site_packages)).get("torch")
    libraries = [row for row in torch.files if row[0].startswith("torch/")] if torch else []
    against = [] if external.index or external.wheel else [torch and torch.version, libraries]
    return text_hash(
        repr([recipe(spec, external), spec.interpreter.short_version, platform.machine(), against])
    )[:16]


def _not_in_wheelhouse(folder: Path, external: External) -> BrokenEnvironment:
    return BrokenEnvironment(
        f"{folder} holds no {external.name} {external.version}. Fill it with `attn-qa wheelhouse`, "
        "or add your own build with `attn-qa wheelhouse --adopt WHEEL`."
    )
