"""The rules that span an environment's fields."""

import re
from collections.abc import Iterator

from packaging.version import Version

from attn_qa.model.environment import Environment
from attn_qa.model.violation import Violation, choices


def violations(environment: Environment) -> Iterator[Violation]:
    if environment.extras and not environment.uv_lock:
        yield ("extras",), "extras come from a uv.lock; add `uv_lock`, or remove them"
    yield from _externals(environment)
    yield from _axes(environment)
    yield from _combinations(environment)


def _externals(environment: Environment) -> Iterator[Violation]:
    for index, external in enumerate(environment.external):
        if external.index and external.sdist:
            yield ("external", index), "has both `index` and `sdist`; expected at most one"
        if external.name in (other.name for other in environment.external[:index]):
            yield ("external", index), f"{external.name} is listed twice; expected each package once"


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
