"""Building a venv from nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa import files
from attn_qa.envs.audit import packages
from attn_qa.envs.audit.installed import Distribution, by_name, distributions
from attn_qa.envs.build import external, image, project, recognising
from attn_qa.envs.build.buildtools import SDIST_BUILD_REQUIRES, build_tools
from attn_qa.envs.build.spec import Spec
from attn_qa.envs.build.stamp import Stamp, discard_stamp
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import text_hash
from attn_qa.envs.lock.lockfile import Lock, Pin, file_name, local_path
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.files import folders
from attn_qa.installed import requirements_of
from attn_qa.process import say


def build(spec: Spec, inputs: dict[str, str]) -> Stamp:
    """Returns a stamp that is not yet written: the venv has still to pass its audit."""
    _require_local_packages(spec)
    discard_stamp(spec.folder)
    folders.start_afresh(spec.folder, "a venv", recognising.venv)
    spec.installer.uv(
        *("venv", "--no-project", "--allow-existing", f"--python={spec.interpreter.executable}", spec.folder),
        title=f"Creating {spec.environment.label}",
    )
    borrowed = spec.image.lend(spec.pins, spec.environment) if spec.image else {}
    if spec.image:
        say(f"Borrowing {len(borrowed)} packages from {spec.image.interpreter.executable}.")
    _install(spec, packages.wanted_pins(spec, borrowed) - _built_in_venv(spec))
    while too_old := _too_old(spec, borrowed):
        say(
            f"The lock's packages cannot use the image's {', '.join(sorted(too_old))}; installing the lock's."
        )
        borrowed = {name: distribution for name, distribution in borrowed.items() if name not in too_old}
        _install(
            spec,
            packages.wanted_pins(spec, borrowed) - _built_in_venv(spec) - by_name(spec.site_packages).keys(),
        )
    image.link(borrowed.values(), spec.site_packages, spec.python, spec.interpreter.short_version)
    stamp = Stamp(inputs=inputs, borrowed={name: item.version for name, item in sorted(borrowed.items())})
    _build_in_venv(spec, packages.wanted_pins(spec, borrowed) & _built_in_venv(spec))
    for package in spec.externals:
        wheel = external.obtain(spec, package)
        external.install(spec, wheel)
        stamp.manifests.append(wheel.manifest)
    install_local_packages(spec, stamp)
    return stamp


def install_local_packages(spec: Spec, stamp: Stamp) -> None:
    """The project and the lock's local packages: those that are not in the venv as the checkout has them."""
    changed = [
        name for name, now in project.fingerprints(spec).items() if stamp.fingerprints.get(name) != now
    ]
    if stamp.project and project.PROJECT in changed:  # It may have been renamed since.
        spec.installer.uv(
            "pip", "uninstall", f"--python={spec.python}", stamp.project, title="Removing the project"
        )
        del stamp.identities[stamp.project]
    for name in changed:
        if name == project.PROJECT:
            stamp.project = project.install(spec)
        else:
            project.install_folder(spec, spec.local_pins[name], editable=spec.pins[name].editable, title=name)
            stamp.identities.pop(name, None)
    stamp.fingerprints = project.fingerprints(spec)  # With what the builds have left in the checkout.


def carried_folder(wheelhouse: Path, pin: Pin) -> Path:
    """Where a wheelhouse keeps a URL's file, or the wheel of a commit, so that no other pin can take it."""
    if pin.commit:
        return wheelhouse / "git" / f"{pin.name}-{pin.commit}"
    return wheelhouse / "urls" / f"{pin.name}-{text_hash(repr([pin.place, pin.hashes]))[:16]}"


def tools_in_venv(lock: Lock, names: Iterable[str]) -> list[Requirement]:
    """The build tools of those of `names` that the project's uv settings build against the venv."""
    declared = [
        lock.uv_settings.built_in_venv[name] for name in names if name in lock.uv_settings.built_in_venv
    ]
    return [tool for tools in declared for tool in (*map(Requirement, SDIST_BUILD_REQUIRES), *tools)]


def _require_local_packages(spec: Spec) -> None:
    for pin in spec.pins.values():
        path = local_path(pin.requirement, spec.installer.root) if "://" not in pin.place else None
        if path and not (path.is_file() or read_pyproject(path).installable):
            raise BrokenEnvironment(
                f"The lock takes {pin.name} from {pin.place}, where there is no package. "
                "If that is a git submodule, run `git submodule update --init`, and set `ci.submodules`."
            )


def _built_in_venv(spec: Spec) -> set[str]:
    names = (spec.lock.uv_settings.built_in_venv.keys() & spec.pins.keys()) - spec.local_pins.keys()
    return {name for name in names if not file_name(spec.pins[name].place).endswith(".whl")}


def _build_in_venv(spec: Spec, names: set[str]) -> None:
    if not names:
        return
    # uv keeps one build of an sdist for each set of these variables, and knows nothing of the venv's torch.
    torch = by_name(spec.site_packages).get("torch")
    built_for = {"BUILT_FOR_TORCH": torch.version if torch else ""}
    keyed = {name: spec.lock.uv_settings.build_variables(name) | built_for for name in names}
    with build_tools(spec, tools_in_venv(spec.lock, names)) as variables:
        _install(
            spec,
            names,
            "--no-build-isolation",
            variables=variables,
            settings={"extra-build-variables": keyed},
        )


def _install(
    spec: Spec,
    names: Iterable[str],
    *options: str,
    variables: Mapping[str, str] | None = None,
    settings: Mapping[str, object] | None = None,
) -> None:
    groups = defaultdict(list)
    for pin in (spec.pins[name] for name in sorted(names) if name not in spec.local_pins):
        # A commit is its own hash, and a project's uv.lock has none where its index gave none.
        groups[pin.indexes, bool(pin.hashes)].append(_carried(spec, pin).render())
    for (indexes, hashed), lines in groups.items():
        # Kept, so that the command can be repeated.
        file = spec.folder / f"pins-{text_hash(''.join(lines))[:8]}.txt"
        files.write(file, "".join(lines), files.OWN)
        installer = spec.installer.held_to(indexes, hashed=hashed)
        installer.uv(
            *("pip", "install", f"--python={spec.python}", "--no-deps", *options, *installer.sources),
            *(["--require-hashes"] if hashed else []),
            f"--requirements={file}",
            title=f"Installing the lock of {spec.environment.label}",
            variables=variables,
            settings=settings,
        )


def _carried(spec: Spec, pin: Pin) -> Pin:
    """With the wheelhouse's file in place of a URL."""
    wheelhouse = spec.installer.wheelhouse
    if not wheelhouse or "://" not in pin.place:
        return pin
    for file in carried_folder(wheelhouse, pin).glob("*"):
        fragment = "" if pin.commit else "".join(pin.place.partition("#")[1:])
        return replace(pin, requirement=f"{pin.name} @ {file.as_uri()}{fragment}")
    if pin.place.startswith("file:"):
        return pin
    what = f"build of {pin.name} at {pin.commit}" if pin.commit else f"copy of {file_name(pin.place)}"
    raise BrokenEnvironment(f"{wheelhouse} holds no {what}. Run `attn-qa wheelhouse`.")


def _too_old(spec: Spec, borrowed: dict[str, Distribution]) -> set[str]:
    """Borrowed dependencies, such as typing-extensions, that must and can give way to the lock's version."""
    if not borrowed:
        return set()
    installed = distributions(spec.site_packages)
    markers = spec.interpreter.markers
    unmet = packages.unmet_requirements(spec, installed, {item.name: item for item in installed} | borrowed)
    names: set[str] = {canonicalize_name(requirement.name) for _, requirement in unmet}
    names = (names & borrowed.keys() & spec.pins.keys()) - {"torch", *spec.environment.borrow}
    for requirement in (
        item for lender in borrowed.values() for item in requirements_of(lender.metadata, markers) if names
    ):
        name = canonicalize_name(requirement.name)
        if name in names and not requirement.specifier.contains(
            spec.pins[name].version or "0", prereleases=True
        ):
            names.remove(name)
    return names
