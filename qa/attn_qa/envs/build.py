"""Building a venv from nothing."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa.envs import audit, external, image, project
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.installed import Distribution, by_name, distributions
from attn_qa.envs.lockfile import Pin
from attn_qa.envs.spec import Spec
from attn_qa.envs.stamp import Stamp, discard_stamp
from attn_qa.process import say


def build(spec: Spec, inputs: dict[str, str]) -> Stamp:
    """Returns a stamp that is not yet written: the venv has still to pass its audit."""
    discard_stamp(spec.folder)
    if spec.folder.exists():
        shutil.rmtree(spec.folder)
    spec.installer.uv(
        *("venv", "--no-project", f"--python={spec.interpreter.executable}", spec.folder),
        title=f"Creating {spec.environment.label}",
    )
    borrowed = spec.image.lend(spec.pins, spec.environment.borrow) if spec.image else {}
    if spec.image:
        say(f"Borrowing {len(borrowed)} packages from {spec.image.interpreter.executable}.")
    _install(spec, audit.wanted_pins(spec, borrowed))
    while too_old := _too_old(spec, borrowed):
        say(
            f"The lock's packages cannot use the image's {', '.join(sorted(too_old))}; installing the lock's."
        )
        borrowed = {name: distribution for name, distribution in borrowed.items() if name not in too_old}
        _install(spec, audit.wanted_pins(spec, borrowed) - by_name(spec.site_packages).keys())
    image.link(borrowed.values(), spec.site_packages, spec.python, spec.interpreter.short_version)
    stamp = Stamp(inputs=inputs, borrowed={name: item.version for name, item in sorted(borrowed.items())})
    for package in spec.environment.external:
        wheel = external.obtain(spec, package)
        external.install(spec, wheel)
        stamp.manifests.append(wheel.manifest)
    install_project(spec, stamp)
    return stamp


def install_project(spec: Spec, stamp: Stamp) -> None:
    if stamp.project:  # It may have been renamed since.
        spec.installer.uv(
            "pip", "uninstall", f"--python={spec.python}", stamp.project, title="Removing the project"
        )
        del stamp.identities[stamp.project]
    for name, folder in spec.local_pins.items():
        project.install_folder(spec, folder, editable=spec.pins[name].editable, title=name)
        stamp.identities.pop(name, None)
    if spec.environment.project != "none":
        stamp.project = project.install(spec)
    stamp.project_fingerprint = project.fingerprint(spec)


def commit_folder(wheelhouse: Path, pin: Pin) -> Path:
    """Where a wheelhouse keeps the wheel that was built from a pinned commit."""
    return wheelhouse / "git" / f"{pin.name}-{pin.commit}"


def _install(spec: Spec, names: Iterable[str]) -> None:
    pins = [spec.pins[name] for name in sorted(names) if name not in spec.local_pins]
    hashed = [pin.render() for pin in pins if pin.hashes]
    _install_lines(spec, hashed, "--require-hashes")
    # A commit is its own hash, and a project's uv.lock has none where its index gave none.
    _install_lines(spec, [f"{_source(spec, pin)}\n" for pin in pins if not pin.hashes])


def _install_lines(spec: Spec, lines: Collection[str], *options: str) -> None:
    if not lines:
        return
    file = spec.folder / (
        "hashed.txt" if options else "direct.txt"
    )  # Kept, so that the command can be repeated.
    file.write_text("".join(lines), encoding="utf-8")
    spec.installer.uv(
        *("pip", "install", f"--python={spec.python}", "--no-deps", *options, *spec.installer.sources),
        f"--requirements={file}",
        title=f"Installing the lock of {spec.environment.label}",
    )


def _source(spec: Spec, pin: Pin) -> str:
    if not (pin.commit and spec.installer.wheelhouse):
        return pin.requirement
    for wheel in commit_folder(spec.installer.wheelhouse, pin).glob("*.whl"):
        return f"{pin.name} @ {wheel.as_uri()}"
    raise BrokenEnvironment(
        f"{spec.installer.wheelhouse} holds no build of {pin.name} at {pin.commit}. Run `attn-qa wheelhouse`."
    )


def _too_old(spec: Spec, borrowed: dict[str, Distribution]) -> set[str]:
    """Borrowed dependencies, such as typing-extensions, that must and can give way to the lock's version."""
    if not borrowed:
        return set()
    installed = distributions(spec.site_packages)
    markers = spec.interpreter.markers
    unmet = audit.unmet_requirements(spec, installed, {item.name: item for item in installed} | borrowed)
    names: set[str] = {canonicalize_name(requirement.name) for _, requirement in unmet}
    names = (names & borrowed.keys() & spec.pins.keys()) - {"torch", *spec.environment.borrow}
    for requirement in (item for lender in borrowed.values() for item in lender.requires(markers) if names):
        name = canonicalize_name(requirement.name)
        if name in names and not requirement.specifier.contains(
            spec.pins[name].version or "0", prereleases=True
        ):
            names.remove(name)
    return names
