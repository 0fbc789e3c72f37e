"""What a lock must ask for in order to hold the packages that some runs used."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.adopt.declared.requirements import as_line, wheel_of
from attn_qa.adopt.notes import listed
from attn_qa.adopt.proposal import COMPILED, PYTORCH_INDEX
from attn_qa.adopt.seen.reports import Run
from attn_qa.envs.audit.installed import is_kernel_package
from attn_qa.errors import QaError
from attn_qa.masking import MASK
from attn_qa.model.observed import Package

_PYTORCH_BUILD = re.compile(r"[\d.]+(?P<nightly>\.dev\d+)?\+(?P<build>cpu|cu\d+)")


@dataclass
class Wanted:
    packages: dict[str, Package]  # Those that were used, with all that they require.
    lines: list[str] = field(default_factory=list)  # For a `.in`.
    external: list[dict[str, Any]] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)


def wanted(runs: Sequence[Run], chosen: Mapping[str, Requirement], left_out: Collection[str]) -> Wanted:
    """`chosen` replace what was seen, along with whatever only that required."""
    run, installed = runs[0], {name: each for name, each in runs[0].packages.items() if name not in left_out}
    used = {each.name for other in runs for each in other.python.packages if each.used} & installed.keys()
    project = [run.project.name] if run.project else []
    top = set(project) | {name for name in used if name in ("torch", "pytest") or is_kernel_package(name)}
    required = {name: _with_dependencies(installed, [name]) for name in used}
    for name in sorted(used, key=lambda name: (-len(required[name]), name)):  # Dependents come first.
        if name not in _with_dependencies(installed, top):
            top.add(name)
    kept = {name: each for name, each in installed.items() if name not in chosen}
    found = Wanted({name: kept[name] for name in sorted(_with_dependencies(kept, top))})
    apart = [*project, *(COMPILED & (found.packages.keys() | chosen.keys()))]  # They go in after the lock.
    top |= {each for name in apart if name in installed for each in _required_by(installed[name])}
    found.packages |= {name: kept[name] for name in _with_dependencies(kept, top)}
    unknown = []
    for name, package in found.packages.items():
        if name in COMPILED and name not in project:
            found.external.append(_external(run, package, _place(run, package)))
        elif name not in project and (lines := _lines(run, package)) is None:
            unknown.append(f"{name} {package.version}")
        elif name not in project and (name in top or package.url or "+" in package.version):
            found.lines += lines or ()
        _add_departures(found, package, installed, chosen)
    if unknown:
        raise QaError(
            f"no other machine could get {listed(unknown, 12)}: no index, URL or file of this repository "
            "is known to have that build. Name one with --package, as NAME==VERSION, a URL or a path"
        )
    found.lines += [as_line(each) for name, each in chosen.items() if name not in COMPILED]
    found.external += [_chosen_external(run, chosen[name]) for name in sorted(COMPILED & chosen.keys())]
    found.exclude += project  # Or a dependency on it would bring the index's.
    return found


def _required_by(package: Package) -> set[str]:
    return {canonicalize_name(Requirement(text).name) for text in package.requires}


def _with_dependencies(installed: Mapping[str, Package], names: Iterable[str]) -> set[str]:
    found, added = set[str](), installed.keys() & names
    while added:
        found |= added
        added = installed.keys() & {each for name in added for each in _required_by(installed[name])} - found
    return found


def _place(run: Run, package: Package) -> str | None:
    """Its path or URL, if another machine can reach that."""
    if path := run.place_of(package):
        return f"./{path}" if (run.root / path).exists() else None
    url = package.url or ""
    return url if url and not re.match(r"(git\+)?file:", url) and MASK not in url else None


def _lines(run: Run, package: Package) -> list[str] | None:
    """None if an index's package of that name and version could be another, or a stranger's."""
    if place := _place(run, package):
        return [f"{package.name} @ {place}" if "://" in place else "-e " * package.editable + place]
    if package.url:
        return None
    pin = f"{package.name}=={package.version}"
    if package.name.startswith("torch") and (own := _PYTORCH_BUILD.fullmatch(package.version)):
        return [pin, f"--extra-index-url {PYTORCH_INDEX}/{'nightly/' * bool(own['nightly'])}{own['build']}"]
    return None if "+" in package.version else [pin]


def _external(run: Run, package: Package, place: str | None) -> dict[str, Any]:
    """With no place it is the published release. A wheelhouse can replace that."""
    record = {"name": package.name, "version": package.version.partition("+")[0]}
    if place:
        wheel = wheel_of(place)
        return record | ({"version": wheel.version, "wheel": place} if wheel else {"sdist": place})
    if package.name == "flash-attn":
        return record
    runtimes = [each.version for name, each in run.packages.items() if name.startswith("nvidia-cuda-runtime")]
    cuda = "".join(max(runtimes, default="13.0").split(".")[:2])
    return record | {"version": re.sub(r"b\d+$", "", record["version"]), "index": f"{PYTORCH_INDEX}/cu{cuda}"}


def _chosen_external(run: Run, requirement: Requirement) -> dict[str, Any]:
    versions = [each.version for each in requirement.specifier if each.operator == "=="]
    versions += [each.version for each in run.python.packages if each.name == requirement.name]
    if not versions and not wheel_of(requirement.url):
        raise QaError(f"--package {requirement}: expected one exact version, or a wheel")
    return _external(run, Package(name=requirement.name, version=[*versions, ""][0]), requirement.url)


def _add_departures(
    found: Wanted, package: Package, installed: Mapping[str, Package], chosen: Collection[str]
) -> None:
    """Images go against what their packages declare, as with a newer cuDNN than torch asks for."""
    for requirement in map(Requirement, package.requires):
        name = canonicalize_name(requirement.name)
        there = installed.get(name)
        if name not in chosen and not there:
            found.exclude.append(name)
        elif there and name not in {*chosen, *COMPILED} and not there.url:
            is_met = requirement.specifier.contains(there.version, prereleases=True)
            found.overrides += [] if is_met else [f"{name}=={there.version}"]
