"""Does a venv hold what its lock says, and one FlashAttention generation alone?"""

from collections.abc import Iterator, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attn_qa.envs.audit.installed import Distribution, is_kernel_package
from attn_qa.envs.build.image import not_borrowed
from attn_qa.envs.build.spec import Spec
from attn_qa.envs.build.stamp import Stamp
from attn_qa.installed import requirements_of
from attn_qa.model.kernel import GENERATIONS

HUB_LOADER = "kernels"


def kernel_packages(spec: Spec, installed: Sequence[Distribution]) -> set[str]:
    externals = {external.name for external in spec.environment.external}
    return externals | {
        distribution.name for distribution in installed if is_kernel_package(distribution.name)
    }


def wanted_pins(spec: Spec, borrowed: Mapping[str, object]) -> set[str]:
    """The pins to install. What only a borrowed package needs is the image's affair."""
    return not_borrowed(spec.pins, spec.environment, borrowed) if borrowed else set(spec.pins)


def foreign_generations(spec: Spec, installed: Sequence[Distribution]) -> list[str]:
    environment = spec.environment
    present = [distribution for distribution in installed if distribution.name in GENERATIONS]
    generations = [GENERATIONS[distribution.name] for distribution in present]
    own = [] if environment.hub_kernel or environment.generation == "none" else [environment.generation]
    allowed = [*own, *environment.alongside]
    if len(set(generations)) == len(generations) and set(generations) <= set(allowed):
        return []
    found = " and ".join(f"{item} ({GENERATIONS[item.name].upper()})" for item in present)
    one_each = " and ".join(f"one {generation.upper()}" for generation in allowed)
    rule = f"{one_each} and no other generation" if allowed else "no FlashAttention"
    if environment.hub_kernel and environment.generation in generations:
        rule += ": its own comes from `hub_kernel`, so `exclude` that package"
    return [f"it holds {found}, and may hold {rule}"]


def foreign_to_externals(spec: Spec) -> list[str]:
    """What `foreign_generations` would say only after a build of hours."""
    versions = {name: pin.label for name, pin in spec.pins.items()}
    versions |= {external.name: external.version for external in spec.environment.external}
    planned = [Distribution(name, version, spec.folder) for name, version in sorted(versions.items())]
    return foreign_generations(spec, planned) if spec.externals else []


def missing_generation(spec: Spec, installed: Sequence[Distribution]) -> list[str]:
    generation, names = spec.environment.generation, {distribution.name for distribution in installed}
    if spec.environment.hub_kernel:
        problem = f"its {generation.upper()} comes from `hub_kernel`, and {HUB_LOADER} is not installed"
        return [] if HUB_LOADER in names else [f"{problem}. Add {HUB_LOADER} to its lock"]
    if generation == "none" or generation in map(GENERATIONS.get, names):
        return []
    name = next(name for name, its in GENERATIONS.items() if its == generation)
    return [
        f"its generation is {generation} and {name} is not installed, so no {generation.upper()} test ran. "
        f"Add {name} to its `external` packages or to its lock"
    ]


def against_lock(spec: Spec, stamp: Stamp, installed: Sequence[Distribution]) -> Iterator[str]:
    expected = {name: spec.pins[name].release for name in wanted_pins(spec, stamp.borrowed)}
    expected |= stamp.borrowed | {manifest.name: manifest.version for manifest in stamp.manifests}
    expected |= {stamp.project: None} if stamp.project else {}
    for distribution in installed:
        if distribution.name not in expected:
            yield f"{distribution} is installed and not locked"
        elif (version := expected.pop(distribution.name)) and not _is_version(distribution, version):
            yield f"{distribution} is installed, and {version} is locked"
        elif stamp.identities.get(distribution.name, distribution.identity) != distribution.identity:
            yield f"{distribution} was swapped for another build"
    yield from (
        f"{name} {version or ''}".strip() + " is missing" for name, version in sorted(expected.items())
    )


def unmet_requirements(
    spec: Spec, requirers: Sequence[Distribution], installed: Mapping[str, Distribution]
) -> Iterator[tuple[Distribution, Requirement]]:
    environment = spec.environment
    waived = {
        *environment.exclude,
        *spec.lock.uv_settings.waived,
        *(canonicalize_name(Requirement(text).name) for text in environment.overrides),
    }
    for distribution in requirers:
        for requirement in requirements_of(distribution.metadata, spec.interpreter.markers):
            name = canonicalize_name(requirement.name)
            there = installed.get(name)
            met = there and requirement.specifier.contains(there.version, prereleases=True)
            if not met and name not in waived:
                yield distribution, requirement


def conflicts(spec: Spec, stamp: Stamp, installed: Sequence[Distribution]) -> Iterator[str]:
    """Requirements that no resolver saw: a local or external package's, or any that the image must meet."""
    present = {distribution.name: distribution for distribution in installed}
    unresolved = {stamp.project, *(manifest.name for manifest in stamp.manifests)}
    unresolved |= {*spec.lock.added, *spec.local_pins}
    requirers = [item for item in installed if item.name not in stamp.borrowed]
    source = spec.environment.uv_lock or f"envs/{spec.environment.name}.in"
    for distribution, requirement in unmet_requirements(spec, requirers, present):
        name = canonicalize_name(requirement.name)
        who = f"the project, {distribution}," if distribution.name == stamp.project else distribution
        requirement.marker = None
        if name in stamp.borrowed:
            yield f"{who} requires {requirement}, and the image has {present[name].version}"
        elif name in present and (distribution.name in unresolved or name in unresolved):
            yield f"{who} requires {requirement}, and {source} leads to {present[name].version}"
        elif distribution.name in unresolved:
            yield f"{who} requires {requirement}, which the lock lacks. Add it to {source}"


def _is_version(distribution: Distribution, version: str) -> bool:
    try:
        found = Version(distribution.version.replace("_", "+"))
    except InvalidVersion:
        return False
    # FA2's released wheels have their CUDA and torch in the file's name alone.
    return Version(version) in (found, Version(found.public)) or found == Version(Version(version).public)
