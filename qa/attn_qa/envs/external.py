"""FA2 and FA3, which no lock can hold: from a wheelhouse, from an index, or built once from an sdist."""

import json
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attn_qa.envs import manifest
from attn_qa.envs.buildtools import build_tools
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.file_locks import exclusively
from attn_qa.envs.files import file_hash, text_hash
from attn_qa.envs.installed import by_name
from attn_qa.envs.installer import Installer
from attn_qa.envs.interpreter import can_install
from attn_qa.envs.lockfile import Lock
from attn_qa.envs.manifest import Manifest
from attn_qa.envs.spec import Spec
from attn_qa.matrix import External
from attn_qa.process import say

SDIST_BUILD_REQUIRES = ("setuptools", "wheel", "ninja", "packaging", "psutil")
ARCHITECTURES = "FLASH_ATTN_CUDA_ARCHS"
# These change how fast a build goes, and not what it makes.
PACE = ("MAX_JOBS", "NVCC_THREADS")
LEAVES_OUT = re.compile(r"FLASH_?ATTENTION_(?:DISABLE|SKIP)_(\w+)")
# FA2's setup.py has no switch for its features: they go by macros, as in NVCC_APPEND_FLAGS.
DEFINES = re.compile(r"-D\s*(\w+)")


@dataclass(frozen=True)
class Wheel:
    path: Path
    manifest: Manifest


def offered(spec: Spec, external: External) -> Wheel | None:
    """The wheelhouse's wheel for this machine. If it has only wheels for others, that is an error."""
    folder = spec.installer.wheelhouse
    paths = sorted(folder.glob("*.whl")) if folder else []
    prefix = external.name.replace("-", "_") + "-"
    refusals, wheels = [], []
    for path in (path for path in paths if path.name.lower().startswith(prefix)):
        if not manifest.manifest_path(path).exists():
            refusals.append(f"{path.name} has no manifest (write one with `attn-qa wheelhouse --adopt`)")
        elif refusal := _refusal(spec, external, wheel := Wheel(path, manifest.read_manifest(path))):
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
    folder = (
        spec.installer.home / "wheels" / f"{external.name}-{external.version}-{_cache_key(spec, external)}"
    )
    with exclusively(folder.with_name(f"{folder.name}.lock"), f"another run that makes {external.name}"):
        for path in sorted(folder.glob("*/*.whl")):
            wheel = Wheel(path, manifest.read_manifest(path))
            if wheel.manifest.runs_on(spec.capability):
                return wheel
        with spec.installer.scratch() as scratch:
            made = scratch / "wheel"
            if external.index:
                wheel = download(spec.installer, spec.lock, external, spec.interpreter.version, made)
            else:
                wheel = _build(spec, external, made)
            folder.mkdir(exist_ok=True)
            kept = made.rename(folder / wheel.manifest.sha256[:16])  # With its manifest, or not at all.
            return Wheel(kept / wheel.path.name, wheel.manifest)


def install(spec: Spec, wheel: Wheel) -> None:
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


def download(installer: Installer, lock: Lock, external: External, python: str, folder: Path) -> Wheel:
    """Save the wheel that `external.index` publishes into an empty folder, with a manifest."""
    if installer.wheelhouse:
        raise _not_in_wheelhouse(installer.wheelhouse, external)
    with installer.scratch() as scratch:
        installer.pip(
            *(
                "download",
                "--no-deps",
                "--only-binary=:all:",
                f"--python-version={python}",
                f"--dest={folder}",
            ),
            *(f"--index-url={external.index}", _requirement_file(lock, external, scratch)),
            title=f"Downloading {external.name} {external.version}",
        )
    (path,) = folder.glob("*.whl")
    described = manifest.describe(path, origin=str(external.index), torch="", cut_down=False)
    manifest.write_manifest(path, described)
    return Wheel(path, described)


def _build(spec: Spec, external: External, folder: Path) -> Wheel:
    installer, prefix = spec.installer, external.name.replace("-", "[-_]")
    if (
        installer.wheelhouse
        and not external.sdist
        and not any(installer.wheelhouse.glob(f"{prefix}-*.tar.gz"))
    ):
        raise _not_in_wheelhouse(installer.wheelhouse, external)
    # Unless forced, FA2's setup.py fetches a ready-made wheel, which nobody locked.
    variables = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
    if spec.capability:
        variables[ARCHITECTURES] = f"{spec.capability[0]}0"
    variables |= _build_variables(external)
    # FA2 refuses a missing feature in host code. With a macro that only nvcc sees, it ignores the feature.
    if macros := [f"-D{macro}" for flags in variables.values() for macro in _macros(flags)]:
        variables["CPPFLAGS"] = " ".join([(os.environ | variables).get("CPPFLAGS", ""), *macros])
    architectures = tuple(map(int, re.findall(r"\d+", variables.get(ARCHITECTURES, ""))))
    torch = by_name(spec.site_packages).get("torch")
    say(f"Building {external.name} {external.version} from source, once. FlashAttention 2 can take hours.")
    with build_tools(spec, map(Requirement, SDIST_BUILD_REQUIRES)) as tools, installer.scratch() as scratch:
        installer.pip(
            *("wheel", "--verbose", "--no-deps", "--no-build-isolation", "--no-binary=:all:"),
            *(f"--wheel-dir={folder}", *installer.pip_sources),
            external.sdist or _requirement_file(spec.lock, external, scratch),
            title=f"Building {external.name} {external.version}",
            python=spec.python,
            variables=tools | variables,
        )
    (path,) = folder.glob("*.whl")
    lacks = tuple(dict.fromkeys(feature for each in variables.items() for feature in _left_out(*each)))
    described = manifest.describe(
        path,
        origin=f"built from {external.sdist or 'its published sdist'}",
        torch=f"=={Version(torch.version).public}" if torch else "",
        cut_down=bool(lacks),
        architectures=architectures,
        lacks=lacks,
    )
    wheel = Wheel(path, described)
    if refusal := _refusal(spec, external, wheel):
        raise BrokenEnvironment(f"The wheel that was just built, {path.name}, {refusal}.")
    manifest.write_manifest(path, described)
    return wheel


def copy_into(folder: Path, wheel: Wheel) -> None:
    target = folder / wheel.path.name
    if not target.exists() or not target.samefile(wheel.path):
        shutil.copyfile(wheel.path, target)
    manifest.write_manifest(target, wheel.manifest)


def recipe(spec: Spec, external: External) -> str:
    """What the wheel depends on, but for the torch and the GPU."""
    variables = {name: value for name, value in _build_variables(external).items() if name not in PACE}
    local = spec.installer.root / external.sdist if external.sdist else None
    source = file_hash(local) if local and local.is_file() else external.sdist or external.index
    hashes = spec.lock.external_hashes.get(f"{external.name}=={external.version}")
    return json.dumps([external.version, source, hashes, sorted(variables.items())])


def _build_variables(external: External) -> dict[str, str]:
    """The caller's own switches reach the build too, so they must count in its cache key and manifest."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == ARCHITECTURES or LEAVES_OUT.fullmatch(name) or _left_out(name, value)
    }
    return {} if external.index else inherited | external.build_variables


def _left_out(name: str, value: str) -> list[str]:
    """The features that one variable takes out of a build, as a switch or through compiler flags."""
    switches = [name] if value.upper() in ("TRUE", "1") else _macros(value)
    return [found[1].lower() for found in map(LEAVES_OUT.fullmatch, switches) if found]


def _macros(flags: str) -> list[str]:
    return list(filter(LEAVES_OUT.fullmatch, DEFINES.findall(flags)))


def _cache_key(spec: Spec, external: External) -> str:
    """torch's RECORD tells its CUDA builds apart. Architectures are in each manifest below the key."""
    torch = (spec.image.distributions if spec.image else by_name(spec.site_packages)).get("torch")
    libraries = [row for row in torch.files if row[0].startswith("torch/")] if torch else []
    against = [] if external.index else [torch and torch.version, libraries]
    return text_hash(
        repr([recipe(spec, external), spec.interpreter.short_version, platform.machine(), against])
    )[:16]


def _refusal(spec: Spec, external: External, wheel: Wheel) -> str | None:
    about = wheel.manifest
    torch = (
        spec.image.distributions["torch"].version
        if spec.image
        else getattr(spec.pins.get("torch"), "version", None)
    )
    if (about.name, about.version) != manifest.name_and_version(wheel.path):
        return f"has a manifest for {about.name} {about.version}"
    if not about.stands_for(external.version):
        return f"is version {about.version}, and the matrix asks for {external.version}"
    if not can_install(spec.interpreter.version, wheel.path):
        return f"is not for Python {spec.interpreter.short_version} on this platform"
    if torch and not SpecifierSet(about.torch).contains(torch, prereleases=True):
        return f"was built for torch{about.torch}, and this environment has {torch}"
    if spec.capability and not about.runs_on(spec.capability):
        built = ", ".join(f"SM{architecture}" for architecture in about.architectures)
        return f"was built for {built}, and this GPU is SM{spec.capability[0]}{spec.capability[1]}"
    locked = spec.lock.external_hashes.get(f"{external.name}=={external.version}")
    if locked and about.origin == external.index and f"sha256:{about.sha256}" not in locked:
        return f"came from {about.origin} with the hash sha256:{about.sha256}, which the lock does not hold"
    return None


def _requirement_file(lock: Lock, external: External, folder: Path) -> str:
    requirement = f"{external.name}=={external.version}"
    hashes = (f"--hash={digest}" for digest in lock.external_hashes.get(requirement, ()))
    (folder / "external.txt").write_text(" ".join([requirement, *hashes]))
    return f"--requirement={folder / 'external.txt'}"


def _not_in_wheelhouse(folder: Path, external: External) -> BrokenEnvironment:
    return BrokenEnvironment(
        f"{folder} holds no {external.name} {external.version}. Fill it with `attn-qa wheelhouse`, "
        "or add your own build with `attn-qa wheelhouse --adopt WHEEL`."
    )
