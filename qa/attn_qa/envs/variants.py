"""Environments that vary. Each variant has a lock and a venv of its own."""

import os
from collections.abc import Iterator, Sequence

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.matrix import Environment, Matrix, choices


def environment_of(matrix: Matrix, name: str) -> Environment:
    """The environment at the variant that `Matrix.for_variant` chose."""
    environment = matrix.environments[name]
    if environment.vary and not environment.variant:
        raise BrokenEnvironment(
            f"Environment {name} varies, and no variant is chosen; {choices('', environment.variants)}."
        )
    return environment.with_variant_applied()


def each_variant(
    matrix: Matrix, names: Sequence[str] = (), only: str | None = None
) -> Iterator[tuple[Matrix, str]]:
    """The matrix at each variant of the named environments, or of all. One that does not vary comes once."""
    for name in names:
        if name not in matrix.environments:
            raise BrokenEnvironment(f"no environment is named {name}; {choices(name, matrix.environments)}")
    environments = [matrix.environments[name] for name in dict.fromkeys(names or matrix.environments)]
    known = [variant for environment in environments for variant in environment.variants]
    if only and known and only not in known:
        raise BrokenEnvironment(f"no variant is named {only}; {choices(only, known)}")
    for environment in environments:
        if not environment.vary:
            yield matrix, environment.name
        for variant in environment.variants:
            if only in (None, variant):
                yield matrix.for_variant(variant), environment.name


def chosen_variant() -> str | None:
    return os.environ.get("ATTN_QA_VARIANT") or None
