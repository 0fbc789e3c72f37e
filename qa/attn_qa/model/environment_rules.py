"""The rules that span an environment's fields."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from attn_qa.model.environment import Environment, External
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.violation import Violation, choices

_SHARE_FILES = {"fa2", "fa4"}
_FOR_A_LOCK = ("uv_lock", "external", "exclude", "overrides", "borrow", "vary", "groups", "hold")


def violations(environment: Environment) -> Iterator[Violation]:
    for rules in (_existing, _uv_lock, _externals, _generations, _axes, _combinations):
        yield from rules(environment)


def _existing(environment: Environment) -> Iterator[Violation]:
    if not environment.existing:
        if environment.executable:
            yield ("executable",), "names an existing Python; add `existing: true`, or remove it"
        return
    for field in _FOR_A_LOCK:
        if getattr(environment, field):
            yield (field,), "nothing is installed into an `existing` Python; remove one of the two"


def _uv_lock(environment: Environment) -> Iterator[Violation]:
    if environment.uv_lock:
        if environment.overrides:
            yield ("overrides",), "cannot change a uv.lock; use uv's `override-dependencies`, or a `.in`"
        return
    for field in ("extras", "dependency_groups", "members"):
        if getattr(environment, field):
            yield (field,), f"{field} come from a uv.lock; add `uv_lock`, or remove them"
    if environment.add:
        yield ("add",), f"adds to a uv.lock; with no `uv_lock`, list them in envs/{environment.name}.in"


def _externals(environment: Environment) -> Iterator[Violation]:
    first: dict[str, int] = {}
    for index, external in enumerate(environment.external):
        given = [f"`{field}`" for field in ("index", "sdist", "wheel") if getattr(external, field)]
        if len(given) > 1:
            yield ("external", index), f"has both {given[0]} and {given[1]}; expected at most one"
        if first.setdefault(external.name, index) != index:
            yield ("external", index), f"{external.name} is listed twice; expected each package once"
        if external.wheel and (fault := _wrong_wheel(external, external.wheel)):
            yield ("external", index, "wheel"), fault


def _wrong_wheel(external: External, source: str) -> str | None:
    file = PurePosixPath(unquote(urlsplit(source).path) if "://" in source else source).name
    try:
        name, version, _, _ = parse_wheel_filename(file)
    except InvalidWheelFilename:
        return f"found {file!r}; expected a URL or path that ends in NAME-VERSION-TAGS.whl"
    if name != external.name or Version(external.version) not in (version, Version(version.public)):
        return f"is {name} {version}; expected {external.name} {external.version}"
    return "is built already, so `build_variables` would do nothing" if external.build_variables else None


def _generations(environment: Environment) -> Iterator[Violation]:
    own, beside = environment.generation, environment.alongside
    if own in beside or "none" in beside:
        yield ("alongside",), "expected only other generations than its own, among fa2, fa3 and fa4"
    # Images do hold both. Their audit finds out whose files were installed last.
    if {own, *beside} >= _SHARE_FILES and not environment.existing:
        yield ("alongside",), "FA2 and FA4 both own flash_attn/cute; expected an environment for each"
    if environment.hub_kernel and own == "none":
        yield ("hub_kernel",), "says where its generation comes from; expected a `generation` other than none"
    seen: dict[str, str] = {}
    for index, external in enumerate(environment.external):
        if not (generation := GENERATIONS.get(external.name)):
            continue
        field, found = ("external", index), f"{external.name} is {generation}"
        if (first := seen.setdefault(generation, external.name)) != external.name:
            yield field, f"{found}, as {first} is; expected one of the two"
        elif generation == own and environment.hub_kernel:
            yield field, f"{found}, which comes from `hub_kernel`; expected one of the two"
        elif generation not in (own, *beside):
            allowed = "" if {own, generation} == _SHARE_FILES else f", or `alongside: [{generation}]`"
            yield field, f"{found}, and the generation is {own}; expected another environment for it{allowed}"


def _axes(environment: Environment) -> Iterator[Violation]:
    externals = {external.name: external for external in environment.external}
    for axis, versions in environment.vary.items():
        field = ("vary", axis)
        if len(set(map(Version, versions))) < len(versions):
            yield field, "one version is listed twice, in two spellings; expected each once"
        if axis == "python":
            for version in versions:
                if not re.fullmatch(r"3\.\d+(\.\d+)?", version):
                    yield field, f'found {version!r}; expected a Python version, such as "3.12"'
        elif axis in environment.exclude:
            yield field, f"{axis} is under `exclude`, so no variant would hold it"
        elif axis in externals and (externals[axis].sdist or externals[axis].wheel):
            yield field, "its `sdist` or `wheel` is one version; expected an environment for each"
        elif environment.uv_lock and axis not in externals:
            yield (
                field,
                f"{environment.uv_lock} decides its version; expected `python` or an external package",
            )


def _combinations(environment: Environment) -> Iterator[Violation]:
    vary = environment.vary
    for index, combination in enumerate(environment.vary_except):
        for axis, version in combination.items():
            field = ("vary_except", index, axis)
            if axis not in vary:
                yield field, f"{axis} does not vary; {choices(axis, vary)}"
            elif version not in vary[axis]:
                yield field, f"found {version!r}; {choices(version, vary[axis])}"
    if vary and not environment.variants:
        yield ("vary_except",), "leaves out every variant; expected at least one to remain"
