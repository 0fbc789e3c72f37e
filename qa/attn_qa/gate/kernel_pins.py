"""How a lock's kernel packages differ from its base's. Only a later release is known to lose nothing."""

import os
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from attn_qa.envs.lock.lockfile import local_path, parse_lock
from attn_qa.errors import QaError
from attn_qa.gate.changes import is_upgrade
from attn_qa.installed import markers_for
from attn_qa.matrix import Matrix

# Besides the families' own distributions: what compiles, wraps or connects their kernels.
_KERNEL_PACKAGES = (
    *("*attn*", "*attention*", "*kernel", "*kernels", "flashinfer*", "xformers", "transformer-engine*"),
    *("*triton", "jax", "jaxlib", "nvidia-cudnn*", "nvidia-cutlass*", "nvidia-nccl*", "apache-tvm-ffi"),
)
_NO_KERNEL = ("ipykernel", "attn-qa")
_LOCAL_SOURCES = ("editable", "directory", "path")
# Where suites can run. A marker that tells only other machines apart changes nothing here.
_MACHINES = [
    markers_for(f"3.{minor}")
    | {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": processor}
    for minor in range(10, 15)
    for processor in ("x86_64", "aarch64")
]


class Build(NamedTuple):
    version: str  # Empty for a URL or a path.
    source: str  # All else that says where it comes from.
    hashes: frozenset[str]
    marker: str | None = None
    place: Path | None = None  # Its folder or file, if it is on this machine.

    def __str__(self) -> str:
        return " ".join(filter(None, [self.version, self.source, self.marker and f"where {self.marker}"]))

    def follows(self, old: "Build") -> bool:
        same_files = self.version == old.version and (self.hashes == old.hashes or not old.hashes)
        return self.source == old.source and (same_files or is_upgrade(old.version, self.version))


Builds = dict[str, set[Build]]  # A lock may hold one for each platform or Python.


def kernel_packages(matrix: Matrix, environment: str) -> set[str]:
    """Names and patterns."""
    names = {*_KERNEL_PACKAGES, *(each.name for each in matrix.environments[environment].external)}
    for family in matrix.families.values():
        modules = (entry.partition(":")[0].partition(".")[0] for entry in family.forward + family.backward)
        names.update(family.distributions or map(canonicalize_name, modules))
    return names


def read_builds(content: bytes, path: Path, root: Path) -> Builds:
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        is_uvs = path.name == "uv.lock"
        pairs = list(_uv_builds(text, path.parent) if is_uvs else _pinned_builds(text, path, root))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise QaError(f"{path} is no lock: {error}") from None
    builds: Builds = defaultdict(set)
    for name, build in pairs:
        builds[canonicalize_name(name)].add(build)
    return dict(builds)


def _uv_builds(text: str, folder: Path) -> Iterator[tuple[str, Build]]:
    for package in tomllib.loads(text).get("package", ()):
        files = [package.get("sdist", {}), *package.get("wheels", ())]
        source = " ".join(f"from {place}" for place in package.get("source", {}).values())
        hashes = frozenset(file["hash"] for file in files if "hash" in file)
        places = [place for kind, place in package.get("source", {}).items() if kind in _LOCAL_SOURCES]
        place = Path(os.path.normpath(folder / places[0])) if places else None
        yield package["name"], Build(package.get("version", ""), source, hashes, place=place)


def _pinned_builds(text: str, path: Path, root: Path) -> Iterator[tuple[str, Build]]:
    lock = parse_lock(text, str(path), root)
    for pin in lock.pins:
        source = "" if pin.version else pin.requirement
        place = local_path(source, root)
        yield pin.name, Build(pin.version or "", source, frozenset(pin.hashes), pin.marker, place)
    for requirement, hashes in lock.external_hashes.items():
        name, _, version = requirement.partition("==")
        yield name, Build(version, "external", frozenset(hashes))


def moves(old: Builds, new: Builds, patterns: set[str]) -> Iterator[str]:
    """Every change to a kernel package, upgrades too."""
    for name, before, after in _changed(old, new, patterns):
        yield _in_words(name, before, after)


def losses(old: Builds, new: Builds, patterns: set[str]) -> Iterator[str]:
    for name, before, after in _changed(old, new, patterns):
        if not before and all(build.source == "external" for build in after):
            continue  # The matrix had named it, and the lock now holds its hash.
        if not all(_is_kept(_on(machine, before), _on(machine, after)) for machine in _MACHINES):
            yield _in_words(name, before, after)


def local_places(builds: Builds, patterns: set[str]) -> set[Path]:
    """Where kernel packages are built from, such as a submodule. Their pins stay the same as they change."""
    return {each.place for name in builds if is_kernel(name, patterns) for each in builds[name] if each.place}


def is_kernel(name: str, patterns: set[str]) -> bool:
    return name not in _NO_KERNEL and any(fnmatchcase(name, pattern) for pattern in patterns)


def _changed(old: Builds, new: Builds, patterns: set[str]) -> Iterator[tuple[str, set[Build], set[Build]]]:
    for name in sorted(old | new):
        before, after = old.get(name, set()), new.get(name, set())
        if before != after and is_kernel(name, patterns):
            yield name, before, after


def _on(machine: dict[str, str], builds: set[Build]) -> list[Build]:
    return [build for build in builds if not build.marker or Marker(build.marker).evaluate(machine)]


def _is_kept(before: list[Build], after: list[Build]) -> bool:
    succeeded = all(any(build.follows(earlier) for build in after) for earlier in before)
    return succeeded and all(any(map(build.follows, before)) for build in after)


def _in_words(name: str, before: set[Build], after: set[Build]) -> str:
    was, now = (" and ".join(sorted(map(str, builds))) or "nothing" for builds in (before, after))
    return f"{name} changes from {was} to {'other files of that version' if was == now else now}"
