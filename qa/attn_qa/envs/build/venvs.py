"""Reusing a venv or building it again, auditing it, and holding it while a suite runs."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping

from attn_qa import files
from attn_qa.envs import existing
from attn_qa.envs.audit import integrity, packages
from attn_qa.envs.audit.installed import distributions
from attn_qa.envs.build import external, fresh, project, usage
from attn_qa.envs.build.spec import Spec, spec_for
from attn_qa.envs.build.stamp import Stamp, discard_stamp, read_stamp
from attn_qa.envs.errors import BrokenEnvironment, failed_audit
from attn_qa.envs.file_locks import exclusively, shared
from attn_qa.envs.files import text_hash
from attn_qa.envs.venv import ConcessionKind, Venv
from attn_qa.matrix import Matrix
from attn_qa.model.kernel import GENERATIONS
from attn_qa.process import say


@contextlib.contextmanager
def prepare(matrix: Matrix, name: str, *, capability: tuple[int, int] | None = None) -> Iterator[Venv]:
    """Yield the environment's venv, audited. Others may use it meanwhile, and nobody can rebuild it.

    `capability` is the GPU's, which an external wheel must have been built for.
    """
    if matrix.environments[name].existing:
        with _as_broken(name):
            found = existing.audited(matrix, matrix.environments[name])
        yield found
        return
    with _as_broken(name):
        spec = spec_for(matrix, name, capability)
    with prepare_spec(spec) as venv:
        yield venv


@contextlib.contextmanager
def prepare_spec(spec: Spec) -> Iterator[Venv]:
    name = spec.environment.label
    with contextlib.ExitStack() as stack:
        # Two locks, so that a run which waited for a build need not wait for the builder's suite too.
        with (
            _as_broken(name),
            exclusively(usage.beside(spec.folder, "preparing"), f"another run that prepares {name}"),
        ):
            usage.note(spec.folder, spec.matrix_path)
            venv = _ready(spec)
            stack.enter_context(shared(usage.beside(spec.folder, "in-use"), f"a rebuild of {name}"))
        yield venv


@contextlib.contextmanager
def _as_broken(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BrokenEnvironment(f"Environment {name} cannot be prepared: {error}") from error


def _ready(spec: Spec) -> Venv:
    name, started = spec.environment.label, time.monotonic()
    if foreign := packages.foreign_to_externals(spec):
        raise failed_audit(spec.environment.label, foreign)
    inputs, stamp = _inputs(spec), read_stamp(spec.folder)
    if stamp:
        reasons, damaged = _reasons_to_rebuild(spec, stamp, inputs)
    else:
        unfinished = "its last build did not finish, or another version of attn-qa made it"
        reasons, damaged = [unfinished] if spec.folder.exists() else [], set()
    timings = {"audit": time.monotonic() - started}
    reused = bool(stamp and not reasons)
    if not stamp or reasons or stamp.fingerprints != project.fingerprints(spec):
        with exclusively(usage.beside(spec.folder, "in-use"), f"the suites that use {name} to end"):
            started = time.monotonic()
            files.delete(spec.installer.log, files.LOG)
            if stamp and reused:
                say(f"Installing the project into {name} again: it has changed.")
                discard_stamp(spec.folder)
                fresh.install_local_packages(spec, stamp)
            else:
                say(f"Rebuilding {name}: {'; '.join(reasons[:5])}." if reasons else f"Building {name}.")
                if damaged:
                    spec.installer.evict(damaged)
                stamp = fresh.build(spec, inputs)
            stamp = _seal(spec, stamp)
            timings["build"] = time.monotonic() - started
    return _describe(spec, stamp, timings, reused)


def _inputs(spec: Spec) -> dict[str, str]:
    environment = spec.environment
    wheels = [external.offered(spec, package) for package in spec.externals]
    externals = [
        wheel.manifest.model_dump_json() if wheel else external.recipe(spec, package)
        for package, wheel in zip(spec.externals, wheels, strict=True)
    ]
    settings = environment.model_dump_json(
        include={"generation", "exclude", "overrides", "project", "project_path"}
    )
    held = {name: [index.url for index in pin.indexes] for name, pin in spec.pins.items() if pin.indexes}
    further: dict[str, list[object]] = {
        "the generations that it may hold": [environment.alongside, bool(environment.hub_kernel)],
        "a uv setting": [held, spec.lock.uv_settings.digest, spec.lock.uv_settings.building],
    }
    return {
        **{what: text_hash(repr(values)) for what, values in further.items() if any(values)},
        "its lock": spec.lock_hash,
        "its Python": spec.interpreter.identity,
        "its place": str(spec.folder),
        "its entry in the matrix": settings,
        "an external package": json.dumps(externals),
        "the image": json.dumps([spec.image.identity, environment.borrow]) if spec.image else "",
    }


def _reasons_to_rebuild(spec: Spec, stamp: Stamp, inputs: dict[str, str]) -> tuple[list[str], set[str]]:
    """Also returns the packages that uv's cache must forget first."""
    installed = distributions(spec.site_packages)
    changed = [what for what in inputs | stamp.inputs if stamp.inputs.get(what) != inputs.get(what)]
    reasons = [f"{what} has changed" for what in changed]
    kernels = packages.kernel_packages(spec, installed)
    if not reasons and (foreign := packages.foreign_generations(spec, installed)):
        # Something installs generations into this venv behind our back. A quiet repair would hide that.
        discard_stamp(spec.folder)
        problems = [*foreign, *integrity.collisions(installed, kernels)]
        raise failed_audit(spec.environment.label, problems, "The next run builds it again.")
    if not all(manifest.runs_on(spec.capability) for manifest in stamp.manifests):
        reasons.append("an external wheel was built for another GPU")
    if not spec.python.exists() or _configuration(spec) != stamp.configuration:
        reasons.append("its Python or its pyvenv.cfg was changed")
    checked = integrity.check_files(
        spec.site_packages, installed, kernels, stamp.verified, stamp.as_published
    )
    reasons += [*packages.against_lock(spec, stamp, installed), *checked.problems]
    if not reasons and checked.verified != stamp.verified:
        stamp.verified = checked.verified
        stamp.write(spec.folder)
    return reasons, checked.damaged_in_cache


def _seal(spec: Spec, stamp: Stamp, *, before_eviction: Mapping[str, str] | None = None) -> Stamp:
    """Audit a new build in full, and mark it finished."""
    installed = distributions(spec.site_packages)
    kernels = packages.kernel_packages(spec, installed)
    problems = [
        *packages.foreign_generations(spec, installed),
        *packages.missing_generation(spec, installed),
        *integrity.collisions(installed, kernels),
        *packages.against_lock(spec, stamp, installed),
        *packages.conflicts(spec, stamp, installed),
    ]
    if problems:
        raise failed_audit(spec.environment.label, problems)
    checked = integrity.check_files(
        spec.site_packages, installed, kernels, stamp.verified, stamp.as_published
    )
    if checked.faulty and before_eviction is None:
        say(f"uv's cache is damaged ({'; '.join(checked.problems)}). Fetching those packages again.")
        spec.installer.evict(checked.faulty)
        return _seal(spec, fresh.build(spec, stamp.inputs), before_eviction=checked.differing)
    if checked.differing and checked.differing == before_eviction:
        # Two downloads with the lock's hash agree, so the wheel's own RECORD is wrong, as after a repacking.
        stamp.as_published = checked.differing
        checked = integrity.check_files(
            spec.site_packages, installed, kernels, checked.verified, checked.differing
        )
    if checked.problems:
        raise failed_audit(spec.environment.label, checked.problems)
    stamp.identities = {distribution.name: distribution.identity for distribution in installed}
    stamp.configuration, stamp.verified = _configuration(spec), checked.verified
    stamp.write(spec.folder)
    return stamp


def _configuration(spec: Spec) -> str:
    file = spec.folder / "pyvenv.cfg"
    return f"{spec.python.resolve()}\n{file.read_text(errors='replace')}" if file.exists() else ""


def _unhashed(spec: Spec, stamp: Stamp) -> list[str]:
    """The kernel packages that were installed on trust."""
    found = [
        f"{about.name} {about.version} was installed with no hash or commit in the lock: run `attn-qa lock`"
        for package, about in zip(spec.externals, stamp.manifests, strict=True)
        if external.is_unhashed(spec.lock, package, about)
    ]
    return found + [
        f"{name} {pin.label} was installed with no hash, as its index gave {spec.environment.uv_lock} none"
        for name, pin in spec.pins.items()
        if name in GENERATIONS and name not in stamp.borrowed and pin.version and not pin.hashes
        if any("://" in index.url for index in pin.indexes)
    ]


def _describe(spec: Spec, stamp: Stamp, timings: dict[str, float], reused: bool) -> Venv:
    concessions: dict[ConcessionKind, str] = {}
    if cut_down := [manifest for manifest in stamp.manifests if manifest.cut_down]:
        concessions["cut_down_wheel"] = "; ".join(
            f"{manifest.name} {manifest.version} lacks {', '.join(manifest.lacks)}" for manifest in cut_down
        )
    if unhashed := _unhashed(spec, stamp):
        concessions["unhashed_wheel"] = "; ".join(unhashed)
        say(f"warning: {concessions['unhashed_wheel']}.")
    if spec.image:
        locked = {name: pin.label for name, pin in spec.pins.items()}
        locked |= {package.name: package.version for package in spec.environment.external}
        differing = [
            f"{name} {version} (locked: {locked.get(name, 'none')})"
            for name, version in stamp.borrowed.items()
            if version != locked.get(name)
        ]
        unlike = f"; unlike the lock: {', '.join(differing)}" if differing else ""
        concessions["image_torch"] = f"torch {stamp.borrowed['torch']} from the image{unlike}"
    return Venv(
        name=spec.environment.name,
        path=spec.folder,
        python=spec.python,
        python_version=spec.interpreter.version,
        site_packages=spec.site_packages,
        versions={name: identity.split()[0] for name, identity in stamp.identities.items()},
        lock_hash=spec.lock_hash,
        manifests=tuple(stamp.manifests),
        borrowed=stamp.borrowed,
        concessions=concessions,
        timings=timings,
        reused=reused,
    )
