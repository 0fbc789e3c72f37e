"""Which suites must run, and why. The plan and the gate each work it out from the diff."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from attn_qa import repository
from attn_qa.gate import declarations, kernel_pins, locks
from attn_qa.gate.base import Base
from attn_qa.gate.diff import Change, changes_since
from attn_qa.gate.event import Event
from attn_qa.gate.owned_tests import OwnedTests
from attn_qa.matrix import Matrix, Suite
from attn_qa.model import globs
from attn_qa.report import plan

Due = dict[str, str]  # The reason, by suite.
BY_TIER = "its tier"

_CODE = (
    *(".py", ".pyx", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh"),
    *(".toml", ".ini", ".cfg"),
)


def due_suites(matrix: Matrix, event: Event, base: Base | None) -> Due:
    if event.trigger not in ("pull_request", "label"):
        suites = [name for name, suite in matrix.suites.items() if event.trigger in matrix.when(suite)]
        return dict.fromkeys(suites, BY_TIER)
    request = _PullRequest(matrix, event, base)
    return {name: why for name, suite in matrix.suites.items() if (why := next(request.reasons(suite), None))}


class _PullRequest:
    def __init__(self, matrix: Matrix, event: Event, base: Base | None) -> None:
        self._matrix, self._event, self._base = matrix, event, base
        self._changes = changes_since(matrix, base.commit) if base else []
        self._ignored = {
            each for each in self._changes if globs.matches(matrix.ci.ignore_paths, str(each.path))
        }
        self._tests = OwnedTests(matrix, base.commit) if base else None
        self._is_elsewhere = bool(base) and event.commit != repository.commit(matrix, "HEAD")
        self._moved_kernels: dict[str, str | None] = {}

    def reasons(self, suite: Suite) -> Iterator[str]:
        when = self._matrix.when(suite)
        guards = "pull_request" in when or "label" in when
        if guards and self._event.trigger == "label":
            yield BY_TIER
        if self._is_elsewhere and (guards or suite.paths):
            yield "the tested commit is not checked out, so its changes are not known"
        if self._base is None and suite.paths:
            yield "no base is given, so the changed files are not known"
        if self._base and guards:
            yield from self._own_changes(suite, self._base)
        if self._changes and len(self._ignored) == len(self._changes):
            return
        yield from (
            f"{each.path} changes, in its paths" for each in self._changes if each.matches(suite.paths)
        )
        if "pull_request" in when and not suite.paths:
            yield BY_TIER

    def _own_changes(self, suite: Suite, base: Base) -> Iterator[str]:
        """Neither `paths` nor `ignore_paths` can hide these."""
        if base.matrix is None or suite.name not in base.matrix.suites:
            yield "the base's matrix cannot be read" if base.unreadable else "it is new"
            return
        before, after = _records(base.matrix, base.matrix.suites[suite.name]), _records(self._matrix, suite)
        yield from (f"{name} changes" for name, record in after.items() if before.get(name) != record)
        for name in suite.environment:
            if name not in self._moved_kernels:
                asked = declarations.moves(self._matrix, name, base.commit, self._changes, self._ignored)
                self._moved_kernels[name] = next(chain(self._kernel_moves(name, base.commit), asked), None)
            yield from filter(None, [self._moved_kernels[name]])
        tests = self._tests
        for change in self._changes:
            if tests and (
                tests.is_named(suite, change) or (self._counts(change) and tests.are_reached(suite, change))
            ):
                yield f"{change.path} changes, which it uses"

    def _kernel_moves(self, name: str, commit: str) -> Iterator[str]:
        matrix, environment = self._matrix, self._matrix.environments[name]
        packages = kernel_pins.kernel_packages(matrix, name)
        given = (each.sdist or each.wheel for each in environment.external)
        places = {matrix.root / place for place in given if place and "://" not in place}
        for variant in environment.variants or [None]:
            for path_of in locks.kinds(environment):
                path = path_of(matrix.for_variant(variant), name)
                shown = os.path.relpath(path, matrix.root)
                try:
                    old, new = locks.builds(matrix, commit, path, path)
                except locks.NotComparable as error:
                    yield f"{shown}: {error}"
                    continue
                yield from (f"{shown}: {move}" for move in kernel_pins.moves(old or {}, new, packages))
                places |= kernel_pins.local_places(locks.current(matrix, path), packages)
        # The project may have a kernel's name, but which of its files matter is for `paths` to say.
        places -= {matrix.root, matrix.root / environment.project_path, *matrix.root.parents}
        for place in (PurePosixPath(os.path.relpath(place, matrix.root)) for place in sorted(places)):
            changed = (each for each in self._changes if each.touches(place) and self._counts(each))
            yield from (f"{each.path} changes, which a kernel package is built from" for each in changed)

    def _counts(self, change: Change) -> bool:
        """`ignore_paths` may hide pages or data among tests or a kernel's sources, but never code."""
        is_code = change.may_be_folder or change.path.suffix in _CODE
        return is_code or change not in self._ignored


def _records(matrix: Matrix, suite: Suite) -> dict[str, Any]:
    """All that the matrix says about how `suite` runs, by the words for each part."""
    records: dict[str, Any] = {"its record": (suite.model_dump(), set(matrix.when(suite)))}
    for name in suite.environment:
        environment = matrix.environments[name]
        records[f"its environment {name}"] = environment.model_dump(), environment.python or matrix.ci.python
    for name in suite.architectures:
        records[f"its architecture {name}"] = matrix.architectures[name].model_dump()
    return records | {
        "`kernels`": {name: family.model_dump() for name, family in matrix.kernels.items()},
        "`concessions`": set(matrix.concessions),
        "`pass_variables`": set(matrix.pass_variables),
        "`ci.secrets`": set(plan.secrets(matrix, suite)),
        "`ci.submodules`": matrix.ci.submodules,
    }
