"""Warn of locked versions of FA4, the CUTLASS DSL and quack that are known not to work together."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.lock.locks import pinned_versions
from attn_qa.matrix import Matrix

RULES = Path(__file__).with_suffix(".json")  # Written by tools/bad_stacks.py.


def warnings(matrix: Matrix, name: str) -> Iterator[str]:
    """None where every suite is a guard, which may be given a bad stack on purpose."""
    environment = matrix.environments[name]
    suites = [suite for suite in matrix.suites.values() if name in suite.environment]
    if "fa4" not in (environment.generation, *environment.alongside):
        return
    if suites and all(suite.launches_nothing for suite in suites):
        return
    with contextlib.suppress(BrokenEnvironment):  # It has no lock, which is said elsewhere.
        yield from (f"{environment.label}: {problem}" for problem in problems(pinned_versions(matrix, name)))


def problems(versions: Mapping[str, str]) -> Iterator[str]:
    for rule in json.loads(RULES.read_bytes()):
        if _within(versions, rule["bad"]) and not (rule["unless"] and _within(versions, rule["unless"])):
            subject, other = (f"{name} {versions[name]}" for name in rule["bad"])
            yield f"{subject} needs {rule['needs']}, and {other} is locked ({rule['evidence']})"


def _within(versions: Mapping[str, str], ranges: Mapping[str, str]) -> bool:
    try:
        return all(
            SpecifierSet(wanted).contains(Version(versions.get(name, "")), prereleases=True)
            for name, wanted in ranges.items()
        )
    except InvalidVersion:  # It is absent, or comes from git.
        return False
